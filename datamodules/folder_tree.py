"""Works out which folders of an image tree are sites, splits and classes."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fl_lightning.errors import UserError

IMAGE_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
UNSUPPORTED_SUFFIXES = {".dcm", ".dicom", ".heic", ".heif", ".nii", ".svs"}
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


def scan(root: Path) -> list[Entry]:
    """Every image below `root`. Names that differ only in letter case or Unicode form are one site or class."""
    if not root.is_dir():
        raise UserError(f"the image folder {root} does not exist; set data.root to a tree of {LAYOUTS}")
    paths = list(_images(root, frozenset()))
    if not paths:
        raise UserError(f"there are no images in {root}; expected {LAYOUTS}")
    spelling: dict[str, str] = {}
    shapes: dict[tuple[int, bool], Path] = {}
    entries = []
    for path in paths:
        folders = [unicodedata.normalize("NFC", part).strip() for part in path.relative_to(root).parts[:-1]]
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
    _check_classes(entries, root)
    return entries


def _check_classes(entries: list[Entry], root: Path) -> None:
    labels = {entry.label for entry in entries}
    if sum(label.casefold() in SPLIT_NAMES for label in labels) > 1:
        raise UserError(f"the train and test folders in {root} have no class folders; expected {LAYOUTS}")
    if len(labels) < 2:
        raise UserError(f"{root} has one class, '{labels.pop()}'; a classifier needs at least two")
    trained = {entry.label for entry in entries if entry.split == "train"}
    if missing := sorted(labels - trained):
        raise UserError(f"class '{missing[0]}' in {root} has no training images; is its folder's name misspelt?")


def _images(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if folder.resolve() in ancestors:
        raise UserError(f"{folder} links back to a folder that contains it")
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name.casefold() in SYSTEM_FOLDERS:
            continue
        if path.is_dir():
            yield from _images(path, ancestors | {folder.resolve()})
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield path
        elif path.suffix.lower() in UNSUPPORTED_SUFFIXES:
            raise UserError(f"{path} is in a format that cannot be read; export such images as PNG or TIFF")
