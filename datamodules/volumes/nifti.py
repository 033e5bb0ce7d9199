"""Reads NIfTI files through nibabel."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import nibabel
import numpy as np

from fl_lightning.datamodules.volumes.scan import Scan
from fl_lightning.datamodules.volumes.sides import times
from fl_lightning.files import unpacking_limit

MILLIMETRES = {"meter": 1000.0, "micron": 0.001}
DEFLATE_RATIO = 1032
"""The most that gzip can shrink anything. An empty mask comes near it."""


@dataclass(frozen=True, eq=False)
class NiftiScan(Scan):
    """Axes after the third are channels."""

    image: Any

    @classmethod
    def open(cls, path: Path, *, is_mask: bool = False) -> Self:
        try:
            image = nibabel.load(path, mmap=False)
        except nibabel.filebasedimages.ImageFileError:
            raise ValueError("it is no NIfTI file, is cut short, or has or lacks .gz in its name wrongly") from None
        if not isinstance(image, nibabel.Nifti1Image):
            raise ValueError("it holds no volume")
        header, shape = image.header, tuple(map(int, image.shape))
        if (dtype := header.get_data_dtype()).kind not in "buif":
            raise ValueError("its voxels are colours or complex numbers; save them as real numbers")
        size = path.stat().st_size
        packed = DEFLATE_RATIO * size if is_mask else min(DEFLATE_RATIO * size, unpacking_limit(path))
        affine = np.diag([*[MILLIMETRES.get(header.get_xyzt_units()[0], 1.0)] * 3, 1.0]) @ image.affine
        is_placed = bool(header["sform_code"] or header["qform_code"])
        scan = cls(path, (*shape, 1, 1)[:3], math.prod(shape[3:]), affine, is_placed, image)
        if math.prod(shape) * dtype.itemsize > (packed if path.suffix.lower() == ".gz" else size):
            raise ValueError(f"its header states {times(shape)} voxels, too many for its {size:,} bytes")
        return scan

    def stored(self) -> np.ndarray:
        return np.asanyarray(self.image.dataobj).reshape(*self.stored_sides, self.channels)

    def write_stored(self, mask: np.ndarray, path: Path) -> None:
        """With the scan's own header, so that both of its affines stay as they are."""
        header = self.image.header.copy()
        header.set_data_dtype(mask.dtype)
        header["cal_min"] = header["cal_max"] = 0
        header.extensions.clear()
        type(self.image)(mask.reshape(self.image.shape[:3]), None, header).to_filename(path)
