"""Volumes in files as a source of examples."""

import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fl_lightning.datamodules.corpus import Split, key_of
from fl_lightning.datamodules.folder_tree import images_below, is_nifti
from fl_lightning.datamodules.images import dicom
from fl_lightning.datamodules.images.decoding import decoding
from fl_lightning.datamodules.images.masks import NOT_KNOWN_YET, MaskClasses, resized, values_in
from fl_lightning.datamodules.images.storage import file_identity, stored
from fl_lightning.datamodules.options import DataOptions
from fl_lightning.datamodules.records import Record
from fl_lightning.datamodules.volumes.nifti import NiftiScan
from fl_lightning.datamodules.volumes.reading import VolumeReading
from fl_lightning.datamodules.volumes.samples import Volumes
from fl_lightning.datamodules.volumes.scan import Scan
from fl_lightning.datamodules.volumes.series import DicomScan
from fl_lightning.datamodules.volumes.sides import times
from fl_lightning.errors import UserError
from fl_lightning.privacy.held_out import NoisySums

log = logging.getLogger(__name__)

DEFAULT_SIDE = 64
"""Of a volume that is classified as a whole."""
UNLIKE_SPACING = 1.5
NEARLY_WHOLE = 0.02
"""A mask of floats that was saved under a scan's header is scaled to fit its integers, and so comes back inexact."""


def open_scan(path: Path, *, is_mask: bool = False) -> Scan:
    """A NIfTI file, a DICOM file, or a folder with a DICOM series."""
    if is_nifti(path):
        return NiftiScan.open(path, is_mask=is_mask)
    files = images_below(path) if path.is_dir() else [path]
    if not files or not all(map(dicom.is_dicom, files)):
        raise ValueError("it is no NIfTI file, DICOM file or folder of DICOM files")
    return DicomScan.open(path, files)


@dataclass(frozen=True)
class VolumeFiles:
    """Volumes, each decoded only when it is used. Each is resized to one shape.

    Args:
        paths: One for each row.
        origins: Where a table lists each, for errors.
    """

    paths: Sequence[Path]
    origins: Sequence[str] = ()
    _opened: dict[Path, Scan] = field(default_factory=dict)
    _keys: dict[int, int] = field(default_factory=dict)

    @cached_property
    def scans(self) -> list[Scan]:
        return [self._open(row, path) for row, path in enumerate(self.paths)]

    def with_patients(self, records: Sequence[Record], options: DataOptions) -> list[Record]:
        """The volumes' records. One that names no patient gets the one in its DICOM header."""
        if options.patient_ids == "none":
            return list(records)
        return [
            replace(one, patient=one.patient or scan.patient) for one, scan in zip(records, self.scans, strict=True)
        ]

    def keys(self, rows: Tensor) -> Tensor:
        """Of the voxels, as two compressed copies of one volume need not have the same bytes."""
        for row in set(rows.tolist()) - self._keys.keys():
            self._keys[row] = key_of(hashlib.sha256(self.pixels(row).astype(np.float32, order="C").data).digest())
        return torch.tensor([self._keys[row] for row in rows.tolist()], dtype=torch.long)

    def pixels(self, row: int) -> np.ndarray:
        with self.naming(row):
            return self.scans[row].values()

    def fit(self, held_out: Split, train: Split, options: DataOptions) -> VolumeReading:
        return self._reading(options)

    def needs_statistics(self, options: DataOptions) -> bool:
        return False

    def fit_with_noise(self, rows: Tensor, options: DataOptions, sums: NoisySums) -> VolumeReading:
        return self._reading(options)

    def open_shapes(self, noisy: tuple[int, ...], options: DataOptions) -> list[tuple[int, ...]]:
        return []

    def read(self, rows: Tensor, reading: VolumeReading, cache: str) -> Tensor:
        """Volumes that keep their own shapes are read one at a time."""
        shape, *_ = self._shapes(rows.tolist(), reading)
        return self._voxels(rows.tolist(), reading, cache).view(len(rows), *shape)

    def naming(self, row: int, path: Path | None = None) -> AbstractContextManager:
        return decoding(path or self.paths[row], self.origins[row] if self.origins else None)

    def _open(self, row: int, path: Path, *, is_mask: bool = False) -> Scan:
        with self.naming(row, path):
            self._opened[path] = self._opened.get(path) or open_scan(path, is_mask=is_mask)
        return self._opened[path]

    def _reading(self, options: DataOptions) -> VolumeReading:
        """Every scan must have the same channels, so the first one's tell nothing about it."""
        size = [options.image_size or DEFAULT_SIDE] * 3
        return VolumeReading(channels=self.scans[0].channels, size=size, patches=False, pixel_range=options.pixel_range)

    def _shapes(self, rows: Sequence[int], reading: VolumeReading) -> list[tuple[int, ...]]:
        shapes = []
        for row in rows:
            with self.naming(row):
                shapes.append((reading.channels, *reading.sides_of(self.scans[row])))
        return shapes

    def _voxels(self, rows: Sequence[int], reading: VolumeReading, cache: str) -> Tensor:
        """The inputs, end to end."""

        def chunks() -> Iterator[np.ndarray]:
            for row in rows:
                with self.naming(row):
                    voxels = reading.input(self.scans[row])
                yield voxels.numpy().ravel().view(np.uint8)

        size = torch.float32.itemsize * sum(map(math.prod, self._shapes(rows, reading)))
        return stored(chunks(), (size,), cache, _identity(self.scans, rows, reading)).view(torch.float32)


@dataclass(frozen=True, kw_only=True)
class MaskedVolumes(VolumeFiles):
    """Volumes, and for each the file of its mask. Each keeps its shape, and is trained on in patches."""

    masks: Sequence[Path]
    classes: MaskClasses = NOT_KNOWN_YET

    @cached_property
    def mask_scans(self) -> list[Scan]:
        masks = []
        for row, (scan, path) in enumerate(zip(self.scans, self.masks, strict=True)):
            mask = self._open(row, path, is_mask=True)
            # A mask that was saved from a bare array has its scan's axes, and no place or a library's default one.
            is_bare = not mask.is_placed or (np.array_equal(abs(mask.affine), np.eye(4)) and bool(scan.mismatch(mask)))
            if is_bare and type(mask) is type(scan):
                mask = replace(mask, affine=scan.affine)
            cause = scan.mismatch(mask) if mask.channels == 1 else f"it has {mask.channels} channels, and needs one"
            if cause:
                origin = f"{self.origins[row]}: " if self.origins else ""
                raise UserError(f"{origin}the mask {path} does not match its scan {scan.path}: {cause}")
            masks.append(mask)
        return masks

    def mask_values(self) -> Iterator[np.ndarray]:
        return (values_in(self.mask(row), path) for row, path in enumerate(self.masks))

    def read_split(self, split: Split, reading: VolumeReading, cache: str) -> Split:
        rows = split.inputs.tolist()
        shapes = self._shapes(rows, reading)
        pairs = zip(rows, shapes, strict=True)
        chunks = (resized(self.classes.ids(self.mask(row)), shape[1:]).ravel() for row, shape in pairs)
        size, identity = sum(math.prod(shape[1:]) for shape in shapes), _identity(self.mask_scans, rows, reading)
        masks = stored(chunks, (size,), cache, (self.classes, *identity))
        volumes = Volumes(self._voxels(rows, reading, cache), masks, shapes, reading.size)
        return replace(split, inputs=torch.arange(len(rows)), volumes=volumes)

    def mask(self, row: int) -> np.ndarray:
        """What is no number lies outside the marked region, as SPM has it."""
        scan = self.mask_scans[row]
        with self.naming(row, scan.path):
            values = scan.values()[..., 0]
        if values.dtype.kind != "f":
            return values
        values = np.where(np.isnan(values), 0, values)
        return whole if abs(values - (whole := np.rint(values))).max() < NEARLY_WHOLE else values

    def _reading(self, options: DataOptions) -> VolumeReading:
        spacings = np.array([scan.spacing for scan in self.scans])
        if options.spacing is None and (spacings.max(0) > UNLIKE_SPACING * spacings.min(0)).any():
            low, high = (times(tuple(ends.round(2))) for ends in (spacings.min(0), spacings.max(0)))
            log.warning("The scans' voxels range from %s to %s mm; data.spacing resamples them to one size.", low, high)
        spacing = options.spacing and _three(options.spacing)
        return replace(super()._reading(options), size=_three(options.patch_size), patches=True, spacing=spacing)


def _three(given: Sequence) -> list:
    return [*given] * (3 // len(given))


def _identity(scans: Sequence[Scan], rows: Sequence[int], reading: VolumeReading) -> list[object]:
    return [reading.as_dict(), *(file_identity(path) for row in rows for path in scans[row].files)]
