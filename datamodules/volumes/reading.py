"""How a volume becomes an input. Each is read on its own, so nothing is fitted, and nothing costs privacy budget."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.datamodules.volumes.sides import Sides, check_voxel_count

if TYPE_CHECKING:
    from fl_lightning.datamodules.volumes.scan import Scan


@dataclass(frozen=True, kw_only=True)
class VolumeReading:
    """Takes any scan to float32 (channels, slices, rows, columns), upright.

    Args:
        channels: That every scan must have.
        size: Of a patch that is trained on or, without `patches`, of the whole resized volume.
        patches: Whether a volume keeps a shape of its own.
        spacing: With `patches`, the millimetres between voxels that it is resampled to. None: its own.
        pixel_range: The values that become -1 and 1. None: each channel is standardized.
    """

    channels: int
    size: Sequence[int]
    patches: bool
    spacing: Sequence[float] | None = None
    pixel_range: Sequence[float] | None = None
    decided_by_training = None

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{name: value for name, value in stored.items() if name != "kind"})

    def as_dict(self) -> dict[str, Any]:
        return {"kind": "volumes"} | asdict(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, *self.size

    def with_shape(self, shape: Sequence[int]) -> Self:
        return replace(self, size=list(shape[1:]))

    def sides_of(self, scan: "Scan") -> Sides:
        """Of its input. Raises ValueError for a scan that cannot be read so."""
        if scan.channels != self.channels:
            raise ValueError(f"it has {scan.channels} channels, and the others {self.channels}")
        if not self.patches:
            return tuple(self.size)
        factors = 1 if self.spacing is None else scan.spacing / self.spacing
        sides = tuple(max(round(side), 1) for side in (np.array(scan.sides) * factors).tolist())
        check_voxel_count(sides, self.channels)
        return sides

    def input(self, scan: "Scan") -> Tensor:
        sides = self.sides_of(scan)
        channels = torch.from_numpy(np.moveaxis(scan.values(), -1, 0).astype(np.float32, order="C"))
        for values in channels:
            self._scale(values)
        return resampled(channels, sides)

    def _scale(self, values: Tensor) -> None:
        """In place. What lies outside the field of view is the lowest value or no number, and has no say."""
        is_finite = values.isfinite()
        lowest = values[is_finite].min() if is_finite.any() else 0.0
        values.masked_fill_(~is_finite, lowest)
        if self.pixel_range is not None:
            low, high = self.pixel_range
            values.clamp_(low, high).sub_((low + high) / 2).div_((high - low) / 2)
            return
        inside = values[values > lowest]
        inside = inside if len(inside) > 1 and inside.min() < inside.max() else values
        mean, deviation = float(inside.mean()), float(inside.std(correction=0))
        values.sub_(mean).div_(deviation or 1.0)


def resampled(channels: Tensor, sides: Sides) -> Tensor:
    """(C, *sides), in two or three dimensions. Where every side is halved or more, voxels are averaged."""
    if channels.shape[1:] == tuple(sides):
        return channels
    if all(new * 2 <= old for new, old in zip(sides, channels.shape[1:], strict=True)):
        return F.interpolate(channels[None], tuple(sides), mode="area")[0]
    return F.interpolate(channels[None], tuple(sides), mode="trilinear" if len(sides) == 3 else "bilinear")[0]
