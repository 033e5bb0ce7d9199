"""A folder tree of images as a corpus."""

from pathlib import Path

from fl_lightning.datamodules.corpus import Corpus
from fl_lightning.datamodules.folder_tree import scan
from fl_lightning.datamodules.images.files import ImageFiles
from fl_lightning.datamodules.options import DataOptions
from fl_lightning.datamodules.records import Record, corpus_of
from fl_lightning.datamodules.splitting import fitted, read


def folder_catalogue(root: Path, options: DataOptions) -> Corpus:
    """The tree's images, not decoded yet. DICOM files give their patients."""
    entries = scan(root, options.fewest_classes)
    files = ImageFiles([entry.path for entry in entries])
    records = [
        Record(
            origin=str(entry.path),
            label=entry.label,
            split=entry.split,
            site=entry.site,
            patient=None if options.patient_ids == "none" else files.patient_id(row),
        )
        for row, entry in enumerate(entries)
    ]
    return corpus_of(records, files, options, sorted({entry.label for entry in entries}, key=str.casefold))


def read_folder(root: Path, image_size: int | None) -> Corpus:
    """Every image of a published data set, decoded."""
    options = DataOptions(image_size=image_size, patient_ids="none")
    return read(fitted(folder_catalogue(root, options), options), options)
