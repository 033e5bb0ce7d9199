from .base import FederatedDataModule as FederatedDataModule
from .files import (
    FolderDataModule as FolderDataModule,
    NpzDataModule as NpzDataModule,
    TableDataModule as TableDataModule,
)
from .named import NamedDataModule as NamedDataModule
from .wrapped import WrappedDataModule as WrappedDataModule
