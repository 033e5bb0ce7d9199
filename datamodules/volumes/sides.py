"""A volume's size. It is apart from `scan`, so that what only describes volumes does not load nibabel."""

import math

MAX_VOXELS = 400_000_000
"""The largest volume that is decoded, over all its channels. It is a CT of 512 px and 1,500 slices."""

Sides = tuple[int, ...]


def check_voxel_count(sides: Sides, channels: int = 1) -> None:
    if not 0 < math.prod(sides) * channels <= MAX_VOXELS:
        raise ValueError(f"{times(sides)} voxels in {channels} channels are none, or above the limit of {MAX_VOXELS:,}")


def times(sides: Sides) -> str:
    return "x".join(map(str, sides))
