"""LightningDataModules that share a data set out among clients."""

from typing import TYPE_CHECKING

from fl_lightning._lazy import lazy_exports

if TYPE_CHECKING:
    from fl_lightning.datamodules.base import FederatedDataModule
    from fl_lightning.datamodules.files import FolderDataModule, NpzDataModule
    from fl_lightning.datamodules.named import NamedDataModule
    from fl_lightning.datamodules.wrapped import WrappedDataModule

__all__ = ["FederatedDataModule", "FolderDataModule", "NamedDataModule", "NpzDataModule", "WrappedDataModule"]

_HOMES = {
    "FederatedDataModule": "base",
    "FolderDataModule": "files",
    "NamedDataModule": "named",
    "NpzDataModule": "files",
    "WrappedDataModule": "wrapped",
}
__getattr__ = lazy_exports(__name__, _HOMES)
