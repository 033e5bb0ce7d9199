"""Image files as a source of examples."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fl_lightning.datamodules.corpus import Split, key_of
from fl_lightning.datamodules.images.decoding import decode
from fl_lightning.datamodules.images.dicom import is_dicom, patient_id
from fl_lightning.datamodules.images.pixels import Pixels
from fl_lightning.datamodules.images.reading import (
    DEFAULT_SIDE,
    FEW_IMAGES,
    ImageReading,
    fit_ranges,
    fit_shape,
    report_faults,
)
from fl_lightning.datamodules.images.storage import file_identity, stored
from fl_lightning.datamodules.images.votes import voted_reading
from fl_lightning.datamodules.options import DataOptions
from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.data.federated import Shape
from fl_lightning.errors import UserError
from fl_lightning.privacy.held_out import NoisySums

SAMPLE = 2 * FEW_IMAGES
"""How many held-out files of each site and suffix are looked at to settle the reading."""
USUAL_SIDES = (8, 16, 28, 32, 48, 64, 96, 128)


@dataclass(frozen=True)
class ImageFiles:
    """Image files, each decoded only when it is used.

    Args:
        paths: One for each row.
        origins: Where a table lists each file, for errors.
    """

    paths: Sequence[Path]
    origins: Sequence[str] = ()

    def keys(self, rows: Tensor) -> Tensor:
        keys = []
        for row in rows.tolist():
            with self._naming(row), self.paths[row].open("rb") as file:
                keys.append(key_of(hashlib.file_digest(file, "sha256").digest()))
        return torch.tensor(keys, dtype=torch.long)

    def patient_id(self, row: int) -> str | None:
        """From a DICOM file's header."""
        with self._naming(row):
            return patient_id(self.paths[row]) if is_dicom(self.paths[row]) else None

    def fit(self, held_out: Split, train: Split, options: DataOptions) -> ImageReading:
        rows = held_out.inputs.tolist() if options.decide_from == "all" else self._sample(held_out, SAMPLE)
        if options.pixel_range is not None:
            scaled = ImageReading(channels=1, height=1, width=1, pixel_range=tuple(options.pixel_range))  # type: ignore[arg-type]
        else:
            ranges, decided = fit_ranges(self._decoded(rows), self._decoded(self._sample(train, FEW_IMAGES)))
            scaled = ImageReading(channels=1, height=1, width=1, ranges=ranges, decided_by_training=decided)
        return fit_shape(scaled, self._decoded(rows), options)

    def needs_statistics(self, options: DataOptions) -> bool:
        return None in (options.pixel_range, options.image_size, options.channels)

    def fit_with_noise(self, rows: Tensor, options: DataOptions, sums: NoisySums) -> ImageReading:
        size = (options.image_size, options.image_size) if options.image_size else None
        return voted_reading(self._decoded(rows.tolist()), size, options.channels, options.pixel_range, sums)

    def open_shapes(self, noisy: Shape, options: DataOptions) -> list[Shape]:
        if options.image_size and options.channels:
            return []
        sides = sorted(range(1, DEFAULT_SIDE + 1), key=lambda side: (side not in USUAL_SIDES, abs(side - noisy[1])))
        sizes = [noisy[1:], *(() if options.image_size else ((side, side) for side in sides))]
        channel_counts = [options.channels] if options.channels else dict.fromkeys((noisy[0], 1, 3))
        return [(channels, *size) for size in sizes for channels in channel_counts]

    def pixels(self, row: int) -> np.ndarray:
        return next(self._decoded([row])).values

    def read(self, rows: Tensor, reading: ImageReading, cache: str) -> Tensor:
        def chunks() -> Iterator[np.ndarray]:
            faults: Counter[str] = Counter()
            for pixels in self._decoded(rows.tolist()):
                yield reading.apply(pixels, faults)[None]
            report_faults(faults, len(rows))

        def identity() -> Iterator[object]:
            yield reading.as_dict()
            for row in rows.tolist():
                with self._naming(row):
                    yield file_identity(self.paths[row])

        return stored(chunks(), (len(rows), reading.channels, reading.height, reading.width), cache, identity())

    def _sample(self, split: Split, most: int) -> list[int]:
        """Some rows of each site and suffix, as a site's scanner decides its format."""
        order = Streams(0).shared("reading").permutation(len(split))
        sites = [0] * len(split) if split.sites is None else split.sites[order].tolist()
        groups = defaultdict(list)
        for row, site in zip(split.inputs[order].tolist(), sites, strict=True):
            suffix = self.paths[row].suffix.lower()
            groups[site, suffix if suffix[1:].isalpha() else ""].append(row)
        return sorted(row for group in groups.values() for row in group[:most])

    def _decoded(self, rows: Sequence[int]) -> Iterator[Pixels]:
        for row in rows:
            with self._naming(row):
                pixels = decode(self.paths[row])
            yield pixels

    @contextmanager
    def _naming(self, row: int) -> Iterator[None]:
        origin = f"{self.origins[row]}: " if self.origins else ""
        try:
            yield
        except OSError as error:
            raise UserError(f"{origin}cannot read the image {self.paths[row]}: {error.strerror}") from error
        except UserError as error:
            raise UserError(f"{origin}{error}") from error
