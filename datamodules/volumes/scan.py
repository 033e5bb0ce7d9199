"""A volume whose header is read and whose voxels are not, and how its axes lie in the patient."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel import affines, orientations

from fl_lightning.datamodules.volumes.sides import Sides, check_voxel_count, times

UPRIGHT = orientations.axcodes2ornt("SPL")
"""Axial slices from the feet up, each as a radiologist sees it."""


@dataclass(frozen=True, eq=False)
class Scan(ABC):
    """A volume in a file, or in a folder of them.

    Args:
        path: The file or the folder.
        stored_sides: In the order that the file has its axes in.
        channels: Such as the sequences of an MRI.
        affine: Takes a voxel's stored indices to millimetres towards the right, the front and the head.
        is_placed: Whether the file states that affine. If not, it is a convention.
    """

    path: Path
    stored_sides: Sides
    channels: int
    affine: np.ndarray
    is_placed: bool

    def __post_init__(self) -> None:
        check_voxel_count(self.stored_sides, self.channels)
        if not np.isfinite(self.affine).all() or np.linalg.matrix_rank(self.affine[:3, :3]) < 3:
            raise ValueError("its header's spacing or orientation is zero or no number")

    @abstractmethod
    def stored(self) -> np.ndarray:
        """The values (*stored_sides, channels), in the modality's units."""

    @abstractmethod
    def write_stored(self, mask: np.ndarray, path: Path) -> None:
        """Writes a mask (*stored_sides) in this scan's format and geometry."""

    @property
    def patient(self) -> str | None:
        return None

    @property
    def files(self) -> list[Path]:
        return [self.path]

    @property
    def sides(self) -> Sides:
        """Upright, as is all that follows."""
        return tuple(self.stored_sides[axis] for axis in self._turn[:, 0].argsort())

    @property
    def spacing(self) -> np.ndarray:
        """In millimetres."""
        return affines.voxel_sizes(self._upright_affine)

    def values(self) -> np.ndarray:
        """(*sides, channels)."""
        return orientations.apply_orientation(self.stored(), self._turn)

    def write(self, mask: np.ndarray, path: Path) -> None:
        back = orientations.ornt_transform(UPRIGHT, orientations.io_orientation(self.affine))
        self.write_stored(orientations.apply_orientation(mask, back), path)

    def mismatch(self, other: "Scan") -> str | None:
        """Why the other's voxels are not this one's, if they are not. The order of their axes does not matter."""
        if other.sides != self.sides:
            return f"it has {times(other.sides)} voxels, and the scan {times(self.sides)} (slices, rows, columns)"
        corners = np.array(list(itertools.product(*((0, side - 1) for side in self.sides))))
        own, others = (affines.apply_affine(scan._upright_affine, corners) for scan in (self, other))
        distance = np.linalg.norm(own - others, axis=1).max()
        if self.is_placed and other.is_placed and distance > self.spacing.min() / 2:
            return f"by their headers' origins, spacings and directions they lie up to {distance:.1f} mm apart"
        return None

    @property
    def _turn(self) -> np.ndarray:
        return orientations.ornt_transform(orientations.io_orientation(self.affine), UPRIGHT)

    @property
    def _upright_affine(self) -> np.ndarray:
        return self.affine @ orientations.inv_ornt_aff(self._turn, self.stored_sides)
