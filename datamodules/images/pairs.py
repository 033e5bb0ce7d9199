"""Finds the folders `images` and `labels` in a tree, and each image's mask by its name."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fl_lightning.datamodules.folder_tree import SPLIT_NAMES, images_below, name_of, stem_of, visible, with_series
from fl_lightning.datamodules.records import Record
from fl_lightning.engine.data.identity import folded
from fl_lightning.errors import UserError

IMAGE_FOLDERS = {"images": None, "image": None, "imgs": None, "img": None, "imagestr": "train", "imagests": "test"}
"""With the split that the name gives, as in the Medical Segmentation Decathlon."""
MASK_FOLDERS = ("labels", "masks", "label", "mask", "annotations", "segmentations", "gt", "ground_truth")
MARKS = re.compile(r"[-_. ](0000|gt|labels?|mask|seg|segmentation)$")
"""What is often added to the name that an image and its mask share."""
SLICE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
LEVELS_ABOVE = 2
"""A site's folder and a split's."""


class Pair(NamedTuple):
    record: Record
    image: Path
    mask: Path


def folder_pairs(folder: Path, levels: int = LEVELS_ABOVE) -> Iterator[tuple[Path, Path]]:
    """Each folder of images that has a folder of masks beside it."""
    inside = {path.name.casefold(): path for path in visible(folder) if path.is_dir()}
    endings = {name: name.removeprefix("images") if split else "" for name, split in IMAGE_FOLDERS.items()}
    names = [(name, other + ending) for name, ending in endings.items() for other in MASK_FOLDERS]
    found = {inside[name]: inside[other] for name, other in reversed(names) if {name, other} <= inside.keys()}
    for masks in found.values():
        if (array := next(masks.glob("*.np[yz]"), None)) and not images_below(masks):
            raise UserError(f"the mask {array} cannot be read; save masks as PNG or NIfTI, or all in one .npz")
    if found := {images: masks for images, masks in found.items() if images_below(masks)}:
        yield from sorted(found.items())
    elif levels:
        for path in inside.values():
            yield from folder_pairs(path, levels - 1)


def pairs_in(root: Path, folders: Sequence[tuple[Path, Path]]) -> list[Pair]:
    pairs = []
    for images, masks in folders:
        above = [name_of(part) for part in images.parent.relative_to(root).parts]
        sites = [name for name in above if name.casefold() not in SPLIT_NAMES]
        for image, mask in _matched(images, masks):
            parts = [*above, *image.relative_to(images).parts[:-1][:1]]
            splits = [SPLIT_NAMES[name.casefold()] for name in parts if name.casefold() in SPLIT_NAMES]
            split = splits[0] if splits else IMAGE_FOLDERS[images.name.casefold()] or "train"
            record = Record(origin=str(image), label="", split=split, site="/".join(sites) or None)
            pairs.append(Pair(replace(record, patient=_patient_folder(image, images)), image, mask))
    if len({pair.record.site is None for pair in pairs}) > 1:
        raise UserError(f"some images in {root} are in a site's folder, and others are not")
    if all(pair.record.split != "train" for pair in pairs):
        raise UserError(f"{root} has no images to train on")
    return pairs


def _patient_folder(image: Path, images: Path) -> str | None:
    """Slices in a folder of their own are one patient's. DICOM files say whose they are, and a volume is one scan."""
    folders = [name for name in image.relative_to(images).parts[:-1] if name.casefold() not in SPLIT_NAMES]
    return name_of(folders[0]) if folders and image.suffix.casefold() in SLICE_SUFFIXES else None


def _matched(images: Path, masks: Path) -> Iterator[tuple[Path, Path]]:
    """A folder of DICOM slices is one volume, unless its slices have masks of their own in another format."""
    by_name: dict[tuple[str, ...], Path] = {}
    for file in _entries(masks):
        if (first := by_name.setdefault(_key(file, masks), file)) != file:
            raise UserError(f"both {first} and {file} could be one image's mask; keep one")
    taken: dict[Path, Path] = {}
    for entry in _entries(images):
        key = _key(entry, images)
        # An archive's export keeps a series in folders of the patient and the study.
        above = [key[:depth] for depth in range(len(key), 0, -1)] if entry.is_dir() else [key]
        found = next((by_name[name] for name in above if name in by_name), None)
        for image in images_below(entry) if entry.is_dir() and found is None else [entry]:
            if (mask := found or by_name.get(_key(image, images))) is None:
                raise UserError(f"{image} has no mask of the same name in {masks}; give it one, or remove it")
            if (other := taken.setdefault(mask, image)) != image:
                raise UserError(f"{mask} could be the mask of both {other} and {image}; keep one")
            yield image, mask
    if unused := [mask for mask in by_name.values() if mask not in taken]:
        raise UserError(f"the mask {unused[0]} has no image of the same name in {images}; remove it")


def _entries(folder: Path) -> list[Path]:
    """Files that lie directly in the folder, or in a split's, are never a series."""
    paths = images_below(folder)
    is_direct = [path.parent == folder or path.parent.name.casefold() in SPLIT_NAMES for path in paths]
    inner = [path for path, direct in zip(paths, is_direct, strict=True) if not direct]
    return [path for path, direct in zip(paths, is_direct, strict=True) if direct] + with_series(inner)


def _key(path: Path, folder: Path) -> tuple[str, ...]:
    *folders, name = (folded(name_of(part)) for part in (*path.relative_to(folder).parts[:-1], stem_of(path)))
    return *folders, MARKS.sub("", name)
