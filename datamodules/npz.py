"""Reads a data set from a `.npz` file, as MedMNIST, Keras or `numpy.savez` lay it out."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch

from fl_lightning.datamodules.corpus import Corpus, Split, check_size
from fl_lightning.engine.data.samples import scaled
from fl_lightning.errors import UserError

SPLITS = {"train": ("train", "training", ""), "validation": ("val", "valid", "validation"), "test": ("test",)}
ROLES = {
    "inputs": ("images", "image", "imgs", "x", "data", "features", "inputs"),
    "labels": ("labels", "label", "y", "targets", "target"),
}
MAX_CLASSES = 100_000


def read_npz(path: Path) -> Corpus:
    arrays = _arrays(path)
    pairs = {}
    for split in SPLITS:
        inputs, labels = (_find(arrays, split, role, path) for role in ROLES)
        if inputs is None and labels is None and split != "train":
            continue
        if inputs is None or labels is None:
            raise UserError(
                f"{path} has no {split} {'images' if inputs is None else 'labels'}; it holds {', '.join(arrays)}."
                " Name the arrays train_images and train_labels, and likewise for val and test"
            )
        if arrays[inputs].ndim < 2 or arrays[inputs].shape[:1] != arrays[labels].shape[:1]:
            raise UserError(
                f"{path}: the labels do not match the images: {inputs} has the shape {arrays[inputs].shape},"
                f" {labels} {arrays[labels].shape}"
            )
        if len(arrays[inputs]):
            pairs[split] = arrays[inputs], arrays[labels]
    if "train" not in pairs:
        raise UserError(f"{path} has no training examples")
    if len({(inputs.shape[1:], labels[0].size) for inputs, labels in pairs.values()}) > 1:
        raise UserError(f"{path}: the splits differ in the shape of their images or labels")
    all_labels, names = _labels([labels for _, labels in pairs.values()], path)
    all_inputs = _inputs([inputs for inputs, _ in pairs.values()], path)
    splits = {name: Split(inputs, labels) for name, inputs, labels in zip(pairs, all_inputs, all_labels, strict=True)}
    return Corpus(
        train=splits["train"], validation=splits.get("validation"), test=splits.get("test"), class_names=names
    )


def _arrays(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise UserError(f"the data file {path} does not exist; set data.root to a .npz file")
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(sum(member.file_size for member in archive.infolist()), f"the arrays in {path}")
        with np.load(path, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except UserError:
        raise
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise UserError(f"{path} holds pickled objects, which could run code; save plain arrays") from error
        raise UserError(f"{path} is truncated or is no .npz file: {error}") from error


def _find(arrays: dict[str, np.ndarray], split: str, role: str, path: Path) -> str | None:
    spellings = {frozenset(filter(None, (prefix, word))) for prefix in SPLITS[split] for word in ROLES[role]}
    found = [name for name in arrays if frozenset(name.lower().replace("-", "_").split("_")) in spellings]
    if len(found) > 1:
        raise UserError(f"{path}: both {found[0]} and {found[1]} could be the {split} {role}; keep one")
    return found[0] if found else None


def _labels(splits: list[np.ndarray], path: Path) -> tuple[list[torch.Tensor], tuple[str, ...]]:
    labels = np.concatenate([split.reshape(len(split), -1) for split in splits])
    if labels.shape[1] > 1:
        if not np.isin(labels, (0, 1)).all():
            raise UserError(f"{path}: labels with {labels.shape[1]} columns must be 0 or 1")
        names = np.arange(labels.shape[1])
        ids = labels.argmax(1) if (labels.sum(1) == 1).all() else labels
    elif labels.dtype.kind in "US":
        names, ids = np.unique(labels.astype(str).ravel(), return_inverse=True)
    elif not np.isfinite(labels).all() or (labels != labels.astype(np.int64)).any():
        raise UserError(f"{path}: labels must be class names or whole numbers")
    else:
        names, ids = np.unique(labels.astype(np.int64).ravel(), return_inverse=True)
    if not 2 <= len(names) <= MAX_CLASSES:
        raise UserError(f"{path} has {len(names)} distinct labels; a classifier needs from 2 to {MAX_CLASSES}")
    parts = torch.from_numpy(ids.astype(np.int64)).split([len(split) for split in splits])
    return list(parts), tuple(str(name) for name in names)


def _inputs(splits: list[np.ndarray], path: Path) -> list[torch.Tensor]:
    if any(
        split.dtype.kind not in "buif" or (split.dtype.kind == "f" and not np.isfinite(split).all()) for split in splits
    ):
        raise UserError(f"{path}: the images must be finite numbers")
    if splits[0].ndim == 2:
        return [scaled(torch.from_numpy(s if s.dtype == np.uint8 else s.astype(np.float32))) for s in splits]
    low, high = _pixel_range(splits, path)
    if (low, high) != (0, 255) or any(split.dtype != np.uint8 for split in splits):
        splits = [np.rint((split.astype(np.float32) - low) * (255 / (high - low))).astype(np.uint8) for split in splits]
    return [torch.from_numpy(np.ascontiguousarray(_channels_first(split, path))) for split in splits]


def _pixel_range(splits: list[np.ndarray], path: Path) -> tuple[float, float]:
    """The first usual range that holds every pixel, or else the pixels' own."""
    if all(split.dtype == np.uint8 for split in splits):
        return 0, 255
    if len({float(split.max()) <= 1 for split in splits}) > 1:
        raise UserError(f"{path}: some splits have pixels up to 1 and others above; save them on one scale")
    low, high = min(float(split.min()) for split in splits), max(float(split.max()) for split in splits)
    usual = [(0, 1), (-1, 1), (0, 255)]
    return next(
        ((start, end) for start, end in usual if start <= low and high <= end), (min(low, 0), max(high, low + 1))
    )


def _channels_first(images: np.ndarray, path: Path) -> np.ndarray:
    if images.ndim == 3:
        return images[:, None]
    first, last = images.shape[1] in (1, 3, 4), images.shape[-1] in (1, 3, 4)
    if images.ndim != 4 or first == last:
        raise UserError(
            f"{path}: cannot tell the channels in images of shape {images.shape}; save them as (N, H, W) or"
            " (N, H, W, 3), more than 4 px high"
        )
    return (images if first else images.transpose(0, 3, 1, 2))[:, :3]
