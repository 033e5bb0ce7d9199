"""Data modules for the user's own files."""

from dataclasses import dataclass, replace
from pathlib import Path

from fl_lightning.datamodules.base import FederatedDataModule
from fl_lightning.datamodules.corpus import Corpus
from fl_lightning.datamodules.folder_images import folder_catalogue
from fl_lightning.datamodules.npz import npz_catalogue
from fl_lightning.datamodules.tables.catalogue import table_catalogue


class _OwnFiles(FederatedDataModule):
    """Where the files name sites, each is a client."""

    @property
    def by_site(self) -> bool:
        return super().by_site or (self.partition == "auto" and bool(self.corpus.site_names))


@dataclass(kw_only=True, eq=False)
class NpzDataModule(_OwnFiles):
    """The arrays in the `.npz` file `root`: `train_images` and `train_labels`, and likewise for `val` and `test`.

    It may hold `masks` in place of labels, and `sites` and `patients`. Keras's names, such as `x_train`, work too.
    Labels are numbers, names, one-hot rows, or rows of findings with -1 or NaN for unknown. With `task` they are
    measurements, or rows of event and time. Pickled arrays are refused.

    Example:
        NpzDataModule(root="scans.npz", partition="dirichlet", alpha=0.3)
    """

    def catalogue(self) -> Corpus:
        return replace(npz_catalogue(Path(self.root).expanduser(), self), medical=True, private=True)


@dataclass(kw_only=True, eq=False)
class FolderDataModule(_OwnFiles):
    """The images below `root`, as class/image or site/class/image, with or without train and test folders.

    For segmentation, `root` or each site's folder holds `images/` and `labels/`, with files of the same names.
    Their suffixes may differ, `_mask`, `_seg` or `_0000` may be added, and `imagesTr` and `labelsTr` work too.

    A site may lack a class. Names that differ only in letter case are one. Hidden files and system folders are skipped.

    Example:
        FolderDataModule(root="scans", partition="natural", image_size=64)
    """

    def catalogue(self) -> Corpus:
        return replace(folder_catalogue(Path(self.root).expanduser(), self), medical=True, private=True)

    @property
    def by_site(self) -> bool:
        """A tree of classes has two levels also where the upper one is no site."""
        return self.partition == "natural" or (super().by_site and self.corpus.has_masks)


@dataclass(kw_only=True, eq=False)
class TableDataModule(_OwnFiles):
    """The rows of the CSV or Excel file `root`, or of site folders with one each: images, features or texts.

    - Files are `.csv`, `.tsv`, `.xlsx`, `.xls` or `.ods`. `NAME.data` and `NAME.test` are a training and a test split.
      A root such as `heart/processed.*.data` makes each table that fits a site.
    - Names and ids that differ only in letter case or spacing are one, and so are ids such as `0008` and `8.0`.
    - `1,5`, `1.234,5`, `12%` and `72 kg` are numbers. `1.234` goes by the file's other numbers, or else by `decimal`.
    - An empty cell, `?`, `NA` or `#DIV/0!` is a missing feature. A missing label, site, split or patient is refused.
    - A path may have backslashes, another machine's leading folders or no suffix, as long as one file fits.
    - A role that `columns` leaves open goes to a column of its own name, or of a usual one. Those are class, target,
      finding or diagnosis for `label`; status, death or dead for `event`; days, months or years for `time`; file or
      path for `image`; and subject, participant, PID or MRN for `patient`. `text` is always named.

    Example:
        TableDataModule(root="sites", columns={"label": "finding", "image": "file", "patient": "patient_id"})
    """

    def catalogue(self) -> Corpus:
        return replace(table_catalogue(Path(self.root).expanduser(), self), medical=True, private=True)
