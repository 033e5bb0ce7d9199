"""Data modules for the user's own files."""

from dataclasses import dataclass, replace
from pathlib import Path

from fl_lightning.datamodules.base import FederatedDataModule
from fl_lightning.datamodules.corpus import Corpus
from fl_lightning.datamodules.folder_images import read_folder
from fl_lightning.datamodules.npz import read_npz


@dataclass(kw_only=True, eq=False)
class NpzDataModule(FederatedDataModule):
    """The arrays in the `.npz` file `root`."""

    def load(self) -> Corpus:
        return replace(read_npz(Path(self.root).expanduser()), medical=True, private=True)


@dataclass(kw_only=True, eq=False)
class FolderDataModule(FederatedDataModule):
    """The images below `root`, as class/image or site/class/image, with or without train and test folders."""

    def load(self) -> Corpus:
        return replace(read_folder(Path(self.root).expanduser(), self.image_size), medical=True, private=True)
