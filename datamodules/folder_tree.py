"""Works out which folders of an image tree are sites, splits and classes."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fl_lightning.datamodules.images.dicom import DICOM_SUFFIXES, is_dicom
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
UNSUPPORTED_SUFFIXES = {".heic", ".heif", ".nii", ".svs"}
SYSTEM_FOLDERS = {"__macosx", "@eadir", "$recycle.bin", "system volume information"}
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(("val", "valid", "validation"), "validation")
LAYOUTS = "class/image or site/class/image, with or without train and test folders"


@dataclass(frozen=True)
class Entry:
    path: Path
    split: str
    site: str | None
    label: str


def scan(root: Path, fewest_classes: int = 2) -> list[Entry]:
    """Every image below `root`. Names that differ only in letter case or Unicode form are one site or class."""
    if not root.is_dir():
        raise UserError(f"the image folder {root} does not exist; set data.root to a tree of {LAYOUTS}")
    paths = images_below(root)
    if not paths:
        raise UserError(f"there are no images in {root}; expected {LAYOUTS}")
    spelling: dict[str, str] = {}
    shapes: dict[tuple[int, bool], Path] = {}
    entries = []
    for path in paths:
        folders = [name_of(part) for part in path.relative_to(root).parts[:-1]]
        splits = [SPLIT_NAMES[part.casefold()] for part in folders[:-1] if part.casefold() in SPLIT_NAMES]
        names = [part for part in folders[:-1] if part.casefold() not in SPLIT_NAMES] + folders[-1:]
        if not 1 <= len(names) <= 2 or len(splits) > 1:
            raise UserError(f"cannot tell the class of {path}; expected {LAYOUTS}")
        shapes.setdefault((len(names), bool(splits)), path)
        names = [spelling.setdefault(name.casefold(), name) for name in names]
        entries.append(Entry(path, splits[0] if splits else "train", names[0] if len(names) == 2 else None, names[-1]))
    if len(shapes) > 1:
        first, second = list(shapes.values())[:2]
        raise UserError(f"the folder tree is ambiguous: {first} and {second} are laid out differently; use {LAYOUTS}")
    _check_classes(entries, root, fewest_classes)
    _report_empty_folders(root, paths, set(spelling))
    return entries


def _check_classes(entries: list[Entry], root: Path, fewest: int) -> None:
    labels = {entry.label for entry in entries}
    if sum(label.casefold() in SPLIT_NAMES for label in labels) > 1:
        raise UserError(f"the train and test folders in {root} have no class folders; expected {LAYOUTS}")
    if len(labels) < fewest:
        raise UserError(f"{root} has one class, '{labels.pop()}'; a classifier needs at least two")
    trained = {entry.label for entry in entries if entry.split == "train"}
    if missing := sorted(labels - trained):
        raise UserError(f"class '{missing[0]}' in {root} has no training images; is its folder's name misspelt?")


def _report_empty_folders(root: Path, paths: list[Path], names: set[str]) -> None:
    """A site may lack a class, but a class or a site with no image at all is likely a failed copy."""
    filled = {folder for parent in {path.parent for path in paths} for folder in (parent, *parent.parents)}
    above_images = {folder for parent in {path.parent for path in paths} for folder in parent.parents}
    for parent in sorted(folder for folder in above_images if folder.is_relative_to(root)):
        for folder in visible(parent):
            if folder.is_dir() and folder not in filled and name_of(folder.name).casefold() not in names:
                log.warning("The folder %s has no images, and is left out.", folder)


def name_of(part: str) -> str:
    """A file's name as text. One that is not UTF-8 comes from an archive made on Windows."""
    text = os.fsencode(part).decode("cp1252", "replace") if _has_raw_bytes(part) else part
    return unicodedata.normalize("NFC", text).strip()


def _has_raw_bytes(part: str) -> bool:
    return any(unicodedata.category(character) == "Cs" for character in part)


def visible(folder: Path) -> list[Path]:
    """What a folder holds, without hidden files and system folders."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"cannot read the folder {folder}: {error.strerror}") from error
    return [path for path in paths if not path.name.startswith(".") and path.name.casefold() not in SYSTEM_FOLDERS]


def images_below(root: Path) -> list[Path]:
    try:
        return list(_images(root, frozenset()))
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error


def _images(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if folder.resolve() in ancestors:
        raise UserError(f"{folder} links back to a folder that contains it")
    for path in visible(folder):
        suffix = path.suffix.lower()
        if path.is_dir():
            yield from _images(path, ancestors | {folder.resolve()})
        elif suffix in IMAGE_SUFFIXES or suffix in DICOM_SUFFIXES:
            yield path
        elif suffix in UNSUPPORTED_SUFFIXES or path.name.lower().endswith(".nii.gz"):
            raise UserError(f"{path} is in a format that cannot be read; export such images as PNG, TIFF or DICOM")
        elif not suffix[1:].isalpha() and path.name.upper() != "DICOMDIR" and path.is_file() and is_dicom(path):
            yield path
