"""Stacks the frames of a DICOM series, or of a multi-frame file, by where they lie in the patient."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from fl_lightning.datamodules.images import dicom
from fl_lightning.datamodules.images.writing import new_series, write_dicom
from fl_lightning.datamodules.volumes.scan import Scan
from fl_lightning.datamodules.volumes.sides import check_voxel_count
from fl_lightning.files import unpacking_limit

TO_NIFTI_AXES = np.diag([-1.0, -1.0, 1.0, 1.0])
"""DICOM's first two axes point to the left and to the back."""
AXIAL = (1, 0, 0, 0, 1, 0)
UNEVEN = 0.2
"""A slice may lie so many slice distances from its place. Headers round their positions."""


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice's place in its file, and the tags that hold for it."""

    path: Path
    index: int
    tags: Any

    def __str__(self) -> str:
        return f"{self.path.name}, frame {self.index + 1}" if self.index else self.path.name

    @property
    def position(self) -> np.ndarray:
        return np.array(self.tags.ImagePositionPatient, dtype=float)

    @property
    def steps(self) -> np.ndarray:
        """From one row to the next, and from one column to the next, in millimetres (PS3.3, C.7.6.2.1.1)."""
        along_a_row, down_a_column = np.array(self.tags.get("ImageOrientationPatient", AXIAL), float).reshape(2, 3)
        between_rows, between_columns = map(float, self.tags.get("PixelSpacing", (1, 1)))
        return np.stack([down_a_column * between_rows, along_a_row * between_columns])


@dataclass(frozen=True, eq=False)
class DicomScan(Scan):
    """Its stored axes are slices, rows and columns."""

    frames: Sequence[Frame]

    @classmethod
    def open(cls, path: Path, files: Sequence[Path]) -> Self:
        frames, forms = list[Frame](), dict[tuple, Path]()
        for file in files:
            dataset = _open(file)
            form = dataset.Rows, dataset.Columns, int(dataset.get("SamplesPerPixel") or 1)
            forms.setdefault((dataset.get("SeriesInstanceUID"), *form), file)
            check_voxel_count((len(frames) + dicom.frame_count(dataset), *form[:2]), form[2])
            frames += [Frame(file, n, dicom.frame_settings(dataset, n)) for n in range(dicom.frame_count(dataset))]
        if len(forms) > 1:
            first, second = list(forms.values())[:2]
            raise ValueError(f"{first.name} and {second.name} differ in series or size; keep one series a folder")
        *_, rows, columns, channels = next(iter(forms))
        is_placed = all(name in frame.tags for frame in frames for name in dicom.PLACING_TAGS)
        # An older multi-frame file states one position for all its frames.
        is_placed &= len(files) > 1 or len(frames) == 1 or "PerFrameFunctionalGroupsSequence" in dataset
        frames, affine = _by_position(frames) if is_placed else _by_number(frames)
        return cls(path, (len(frames), rows, columns), channels, TO_NIFTI_AXES @ affine, is_placed, frames)

    @property
    def patient(self) -> str | None:
        return dicom.patient_id(self.frames[0].path)

    @property
    def files(self) -> list[Path]:
        return sorted({frame.path for frame in self.frames})

    def stored(self) -> np.ndarray:
        values = np.empty((*self.stored_sides, self.channels), dtype=np.float32)
        for file, places in self._places().items():
            dataset = dicom.open_image(file)
            sign = -1.0 if dataset.PhotometricInterpretation == "MONOCHROME1" else 1.0
            for place, stored in itertools.zip_longest(places, dicom.stored_frames(dataset)):
                if stored is None:
                    raise ValueError(f"{file.name} has fewer frames than its header states")
                units = dicom.rescaled(dicom.without_padding(stored, dataset), self.frames[place].tags)
                values[place] = np.atleast_3d(sign * units)
        return values

    def write_stored(self, mask: np.ndarray, path: Path) -> None:
        """One file for each of the scan's, as a new series of the same study."""
        series = new_series()
        if self.path.is_dir():
            path.mkdir(exist_ok=True)
        for file, places in self._places().items():
            frames = mask[places] if len(places) > 1 else mask[places[0]]
            write_dicom(frames, file, path / file.name if self.path.is_dir() else path, series)

    def _places(self) -> dict[Path, list[int]]:
        """For each file, where each of its frames is in the stack."""
        places: dict[Path, list[int]] = {}
        for place, frame in sorted(enumerate(self.frames), key=lambda pair: pair[1].index):
            places.setdefault(frame.path, []).append(place)
        return places


def _open(file: Path) -> Any:
    dataset = dicom.open_image(file)
    if dataset.get("Modality") == "SEG":
        raise ValueError("it is a DICOM segmentation, which leaves out empty slices; convert it to NIfTI")
    count = dicom.frame_count(dataset)
    if count > file.stat().st_size or count * dataset.Rows * dataset.Columns > unpacking_limit(file):
        raise ValueError(f"{file.name} states {count:,} frames, too many for its size")
    return dataset


def _by_position(frames: Sequence[Frame]) -> tuple[list[Frame], np.ndarray]:
    """Neither files' names nor their numbers need follow the slices' order."""
    for frame in frames:
        if not np.allclose(frame.steps, frames[0].steps, atol=0.01 * np.abs(frames[0].steps).max()):
            raise ValueError(f"{frames[0]} and {frame} differ in direction or spacing; is one of them a localizer?")
    normal = _normal(frames[0])
    frames = sorted(frames, key=lambda frame: frame.position @ normal)
    if len(frames) == 1:
        return frames, _affine(frames[0], normal * _thickness(frames[0]), frames[0].position)
    gaps = np.diff([frame.position @ normal for frame in frames])
    usual = np.median(gaps)
    for gap, (first, second) in zip(gaps, itertools.pairwise(frames), strict=True):
        if gap < 0.001:
            raise ValueError(f"{first} and {second} lie in one place; keep one echo, phase or time a volume")
        if abs(gap - usual) > UNEVEN * usual:
            raise ValueError(f"{first} and {second} are {gap:.3g} mm apart, and most {usual:.3g}; is a slice missing?")
    step = (frames[-1].position - frames[0].position) / (len(frames) - 1)
    return frames, _affine(frames[0], step, frames[0].position)


def _by_number(frames: Sequence[Frame]) -> tuple[list[Frame], np.ndarray]:
    numbers = {frame.path: frame.tags.get("InstanceNumber") for frame in frames}
    if len(numbers) > 1 and len(set(numbers.values()) - {None}) < len(numbers):
        raise ValueError("its files have neither positions nor distinct instance numbers, so their order is not known")
    frames = sorted(frames, key=lambda frame: (int(numbers[frame.path] or 0), frame.index))
    return frames, _affine(frames[0], _normal(frames[0]) * _thickness(frames[0]), np.zeros(3))


def _normal(frame: Frame) -> np.ndarray:
    normal = np.cross(*frame.steps[::-1])
    return normal / np.linalg.norm(normal)


def _thickness(frame: Frame) -> float:
    return abs(float(frame.tags.get("SpacingBetweenSlices") or frame.tags.get("SliceThickness") or 1))


def _affine(frame: Frame, step: np.ndarray, origin: np.ndarray) -> np.ndarray:
    return np.vstack([np.column_stack([step, *frame.steps, origin]), [0, 0, 0, 1]])
