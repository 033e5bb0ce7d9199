"""A data set as it comes from its files, before it is shared out."""

import hashlib
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from fl_lightning.errors import UserError

MAX_BYTES = 8 * 2**30
"""The most that a data set may take in memory. Anything larger is refused before it is decoded."""


@dataclass(frozen=True)
class Split:
    inputs: Tensor
    """uint8 images (N, C, H, W), or float rows (N, F)."""
    labels: Tensor
    """Class ids (N,), or multi-label rows (N, L)."""
    sites: Tensor | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.inputs[rows], self.labels[rows], None if self.sites is None else self.sites[rows])

    def resized(self, size: int | None) -> Self:
        if size is None or self.inputs.ndim != 4 or self.inputs.shape[2:] == (size, size):
            return self
        check_size(len(self) * self.inputs.shape[1] * size**2, f"{len(self)} images at {size} px")
        parts = [resize(part, [size, size], antialias=True) for part in self.inputs.split(4096)]
        return type(self)(torch.cat(parts), self.labels, self.sites)

    def held_out(self, fraction: float, salt: str) -> tuple[Self, Self]:
        """The rest and a fraction of each class, chosen by content: exact repeats stay on one side, for any seed."""
        digests = [hashlib.blake2b(row.tobytes(), digest_size=7, key=salt.encode()) for row in self.inputs.numpy()]
        keys = torch.tensor([int.from_bytes(digest.digest()) for digest in digests])
        classes = self.labels if self.labels.ndim == 1 else torch.zeros(len(self))
        chosen = torch.zeros(len(self), dtype=torch.bool)
        for label in classes.unique():
            distinct = keys[classes == label].unique()
            chosen |= torch.isin(keys, distinct[: round(len(distinct) * fraction)])
        # In the order of their keys, so that the first n examples are a fair sample and names play no part.
        order = keys.argsort(stable=True)
        return self[order[~chosen[order]]], self[order[chosen[order]]]


@dataclass(frozen=True, kw_only=True)
class Corpus:
    train: Split
    validation: Split | None = None
    test: Split | None = None
    class_names: tuple[str, ...]
    site_names: tuple[str, ...] = ()
    medical: bool = False
    private: bool = False
    shuffled: bool = False
    """Whether the splits are in random order already, as the published ones are."""


def check_size(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise UserError(
            f"{what} would take {size / 2**30:.1f} GiB, above the limit of {MAX_BYTES // 2**30} GiB;"
            " use fewer or smaller images (data.image_size)"
        )
