"""A segmentation's classes, which are the values in its masks, and images that come with masks."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, combinations, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F

from fl_lightning.datamodules.corpus import Corpus, Source, Split, key_of
from fl_lightning.datamodules.images.arrays import ImageArrays
from fl_lightning.datamodules.images.decoding import decoding, palette_of, tiff_mask
from fl_lightning.datamodules.images.files import ImageFiles
from fl_lightning.datamodules.images.reading import ImageReading
from fl_lightning.datamodules.images.storage import file_identity, stored
from fl_lightning.datamodules.options import DataOptions
from fl_lightning.datamodules.splitting import FEWEST_OF_A_CLASS
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

BACKGROUND = "background"
MOST_CLASSES = 200
MOST_GREYS = 32
"""More values than this, with gaps between them, are the blurred edges of a mask that was compressed or resized."""
COLOUR = 2**24
"""Is added to a colour's 0xRRGGBB, which keeps it apart from the plain values."""
FOREGROUNDS = (1, 255, 65535)
"""What tools write for the only class of a mask, if not a colour."""
BLURRED = "as if its edges were blurred; save masks as PNG rather than JPEG, and resize them by the nearest neighbour"


def values_in(mask: np.ndarray, origin: object) -> np.ndarray:
    """The distinct values of one mask, in order."""
    values = np.unique(mask)
    if not (np.isfinite(values).all() and (values == np.rint(values.astype(np.float64))).all() and values[0] >= 0):
        raise UserError(f"{origin}: a mask holds whole numbers from 0, and this one has fractions or negative values")
    if len(values) > MOST_GREYS and values[-1] >= MOST_CLASSES:
        raise UserError(f"{origin}: the mask has {len(values)} different values, {BLURRED}")
    return values.astype(np.int64)


def without_colours(mask: np.ndarray) -> np.ndarray:
    """One number for each pixel of a mask (H, W) or (H, W, 3)."""
    if mask.ndim == 2:
        return mask
    red, green, blue = mask.astype(np.int64).transpose(2, 0, 1)
    return np.where((red == green) & (green == blue), red, COLOUR + (red << 16) + (green << 8) + blue)


def resized(ids: np.ndarray, sides: Sequence[int]) -> np.ndarray:
    if ids.shape == tuple(sides):
        return ids
    return F.interpolate(torch.from_numpy(ids.copy())[None, None], tuple(sides), mode="nearest-exact")[0, 0].numpy()


@dataclass(frozen=True)
class MaskClasses:
    """What each class is in the user's masks. The first is the background, and a class's name spells its value."""

    values: Sequence[int]

    @classmethod
    def among(cls, present: Sequence[np.ndarray], origins: Sequence[object], declared: Sequence | None) -> Self:
        """From each mask's `values_in`, unless `data.ranges.mask` declares them."""
        first = {int(value): origin for values, origin in zip(present, origins, strict=True) for value in values}
        classes = cls(sorted(first)) if declared is None else cls.named([BACKGROUND, *map(str, declared)])
        if unlisted := sorted(first.keys() - set(classes.values)):
            raise UserError(f"{first[unlisted[0]]}: data.ranges.mask lacks this mask's value {_name(unlisted[0])}")
        if not 2 <= len(classes.values) <= MOST_CLASSES:
            raise UserError(
                f"the masks, such as {origins[0]}, have {len(classes.values)} distinct values, and a segmentation needs"
                f" from 2 to {MOST_CLASSES}. A picture is read by its colours, without its transparency"
            )
        colours = [value for value in first if value >= COLOUR]
        marks = [value for value in FOREGROUNDS if value in first] + colours * (len(colours) == 1)
        for one, other in combinations(marks if declared is None else (), 2):
            if not any(np.isin((one, other), own).all() for own in present):
                raise UserError(
                    f"{first[one]} marks with {_name(one)} and {first[other]} with {_name(other)}; save the masks alike"
                    " or, if these are two classes, list them in data.ranges.mask"
                )
        log.info("The masks' classes are: %s.", ", ".join(classes.names))
        return classes

    @classmethod
    def named(cls, names: Sequence[str]) -> Self:
        try:
            return cls(sorted(set(map(_value, names))))
        except ValueError:
            raise UserError(f"data.ranges.mask lists whole numbers, or colours as '#ff0000'; got {names[1:]}") from None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(_name, self.values))

    def ids(self, mask: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.values, mask).astype(np.uint8)

    def as_given(self, ids: np.ndarray, *, in_colour: bool = False) -> np.ndarray:
        """A mask with the user's own values. Colours get a last axis, or are numbered where the format has none."""
        values = np.array(self.values)
        if values[-1] < COLOUR:
            return values.astype(np.min_scalar_type(values[-1]))[ids]
        colours = np.where(values < COLOUR, values * 0x010101, values - COLOUR)
        return (colours[:, None] >> [16, 8, 0]).astype(np.uint8)[ids] if in_colour else ids


NOT_KNOWN_YET = MaskClasses(())


def _name(value: int) -> str:
    return BACKGROUND if value == 0 else f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def _value(name: str) -> int:
    if name.startswith("#"):
        return int(without_colours(np.array([[list(bytes.fromhex(name[1:]))]]))[0, 0])
    return 0 if name == BACKGROUND else int(name.removesuffix(".0"))


@dataclass(frozen=True, kw_only=True)
class MaskedArrays(ImageArrays):
    """Arrays of images, and for each an array of masks (N, H, W)."""

    masks: Sequence[np.ndarray]
    classes: MaskClasses = NOT_KNOWN_YET

    def mask_values(self) -> Iterator[np.ndarray]:
        return (values_in(mask, f"{self.path}, mask {row}") for row, mask in enumerate(self._by_row))

    def mask(self, row: int) -> np.ndarray:
        return self._by_row[row]

    @cached_property
    def _by_row(self) -> list[np.ndarray]:
        return list(chain.from_iterable(self.masks))

    def read_split(self, split: Split, reading: ImageReading, cache: str) -> Split:
        rows, sides = split.inputs, reading.shape[1:]
        chunks = (resized(self.classes.ids(self.mask(row)), sides)[None] for row in rows.tolist())
        identity = file_identity(self.path), self.classes, sides, key_of(rows.numpy().tobytes())
        labels = stored(chunks, (len(rows), *sides), cache, identity)
        return replace(split, inputs=self.read(rows, reading, cache), labels=labels)


@dataclass(frozen=True, kw_only=True)
class MaskedFiles(ImageFiles):
    """Image files, and for each the file of its mask."""

    masks: Sequence[Path]
    classes: MaskClasses = NOT_KNOWN_YET

    def mask_values(self) -> Iterator[np.ndarray]:
        """Each mask's values. It must have its image's size."""
        for row, (image, path) in enumerate(zip(self.paths, self.masks, strict=True)):
            (height, width), mask = self.pixels(row).shape[:2], self.mask(row)
            place = f"{self.origins[row]}: " if self.origins else ""
            if mask.shape != (height, width):
                raise UserError(
                    f"{place}the mask {path} does not match its image {image}: it has {mask.shape[1]}x{mask.shape[0]}"
                    f" px, and the image {width}x{height}"
                )
            values = values_in(mask, f"{place}{path}")
            if path.suffix.lower() in (".jfif", ".jpeg", ".jpg") and not np.isin(values, (0, 255)).all():
                raise UserError(f"{place}{path}: the mask is not black and white alone, {BLURRED}")
            yield values

    def mask(self, row: int) -> np.ndarray:
        path, values = self.masks[row], ImageFiles(self.masks, self.origins).pixels(row)
        with decoding(path):
            return without_colours(tiff_mask(path, values))

    def read_split(self, split: Split, reading: ImageReading, cache: str) -> Split:
        rows, sides = split.inputs.tolist(), reading.shape[1:]
        chunks = (resized(self.classes.ids(self.mask(row)), sides)[None] for row in rows)
        identity = self.classes, sides, *(file_identity(self.masks[row]) for row in rows)
        labels = stored(chunks, (len(rows), *sides), cache, identity)
        return replace(split, inputs=self.read(split.inputs, reading, cache), labels=labels)


def segmented(corpus: Corpus, origins: Sequence[object], options: DataOptions) -> Corpus:
    """A corpus whose source has masks, with the classes that these hold. Every mask is read and checked."""
    source: Any = corpus.source
    present, declared = list(source.mask_values()), options.classes or options.ranges.get("mask")
    classes = MaskClasses.among(present, origins, declared)
    if declared is None:
        _refuse_edges(source, present, origins, classes)
        if isinstance(source, MaskedFiles) and len(classes.values) > 2:
            _refuse_mixed_palettes(source.masks)
    highest = torch.from_numpy(classes.ids(np.array([values[-1] for values in present]))).view(-1, 1, 1)
    splits = {name: replace(split, labels=highest[split.inputs]) for name, split in corpus.splits().items()}
    rare = None if declared else _rare_class(Split.joined(list(splits.values())), present, source, classes)
    source = replace(source, classes=classes)
    return replace(corpus.with_splits(splits), source=source, class_names=classes.names, decided_by_training=rare)


def _refuse_edges(source: Any, present: Sequence[np.ndarray], origins: Sequence[object], classes: MaskClasses) -> None:
    """Among greys or colours, a value that never fills 2 x 2 pixels lies between two classes, and is none itself."""
    thin = set(classes.values) if len(classes.values) > 2 and classes.values[-1] >= MOST_CLASSES else set()
    for row in (row for row, values in enumerate(present) if not thin.isdisjoint(values.tolist())):
        mask = source.mask(row)
        corner = mask[:-1, :-1]
        is_filled = (corner == mask[1:, :-1]) & (corner == mask[:-1, 1:]) & (corner == mask[1:, 1:])
        thin -= set(np.unique(corner[is_filled]).tolist())
    if thin:
        origin = next(origin for origin, values in zip(origins, present, strict=True) if min(thin) in values)
        raise UserError(
            f"{origin}: the mask has the value {_name(min(thin))} only in thin lines, {BLURRED}. If that is a class,"
            " list the classes in data.ranges.mask"
        )


def _refuse_mixed_palettes(paths: Sequence[Path]) -> None:
    """Where one index has two colours, and each colour keeps to one index, either could be what marks a class."""
    files: dict[tuple[int, int], Path] = {}
    for path in paths:
        with decoding(path):
            for index, colour in palette_of(path).items():
                files.setdefault((index, without_colours(colour[None, None]).item()), path)
    if len({value for _, value in files}) < len(files):
        return
    for (index, value), (next_index, other) in pairwise(sorted(files)):
        if index == next_index:
            raise UserError(
                f"the masks' palettes differ: index {index} is {_name(value)} in {files[index, value]} and"
                f" {_name(other)} in {files[index, other]}; save them with one palette or, if these are two classes,"
                " list them in data.ranges.mask"
            )


def _rare_class(examples: Split, present: Sequence[np.ndarray], source: Source, classes: MaskClasses) -> str | None:
    """The model has an output for each class, which must not single anybody out."""
    for value, name in zip(classes.values, classes.names, strict=True):
        holders = examples[torch.tensor([value in present[row] for row in examples.inputs.tolist()])]
        people, pictures = set(), set()
        for place, row in enumerate(holders.inputs.split(1)):
            person = place if holders.patients is None else int(holders.patients[place])
            if person not in people and (picture := int(source.keys(row))) not in pictures:
                people.add(person)
                pictures.add(picture)
            if len(people) == FEWEST_OF_A_CLASS:
                break
        else:
            return (
                f"the masks' class {name} has fewer than {FEWEST_OF_A_CLASS} different scans or patients, whom the"
                " model's outputs would show; list the masks' values in data.ranges.mask"
            )
    return None
