"""Pairs candidates with originals, scores each pair, and finds the floors that no information gives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Self

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from fl_lightning.leakage.perceptual import tier_shares
from fl_lightning.tasks import Modality, Row, modality_of, psnr
from fl_lightning.tasks.modality import MAX_PSNR

RECOVERED_DB = 40.0
"""An input counts as recovered above this PSNR."""
DECOYS = 2000
DETAILED_VALUES = 8
"""Inputs with more distinct values than this are not equal by chance."""
ROWS_AT_ONCE = 256
"""A whole epoch's examples, each beside each, would not fit the memory."""
LPIPS_FLOOR_IMAGES = 64

Distance = Callable[[Tensor, Tensor], Tensor]
Classifier = Callable[[Tensor], Tensor]


def match(originals: Tensor, candidates: Tensor) -> Tensor:
    """Each original's candidate in the one-to-one assignment with the highest total PSNR, or -1 if it has none.

    The lowest total squared error would break up exact pairs to improve poor ones.
    """
    chosen = torch.full((len(originals),), -1)
    if len(candidates) and len(originals):
        errors = torch.cdist(originals.flatten(1).double(), candidates.flatten(1).double()).square()
        rows, columns = linear_sum_assignment((errors / originals[0].numel()).clamp(min=10 ** (-MAX_PSNR / 10)).log())
        chosen[rows] = torch.from_numpy(columns)
    return chosen


def centred(images: Tensor, mean: Tensor) -> Tensor:
    """Rows whose products are the images' correlations, once the mean image is taken out."""
    differences = (images.float() - mean).flatten(1)
    return F.normalize(differences - differences.mean(1, keepdim=True), dim=1, eps=1e-3)


def singled_out(own: Tensor, decoys: Tensor) -> Tensor:
    """Which originals each guess picks, given its correlations with them and with the decoys."""
    # A repeat of the best input ties with it. A guess that fits several decoys as well singles nobody out.
    best = torch.cat([own, decoys], dim=1).amax(1, keepdim=True) - 1e-6
    return (own >= best) & (best > 1e-3) & ((decoys >= best).sum(1, keepdim=True) <= 1)


class Gallery:
    """Inputs of the same kind that the client does not hold, and their mean. They may be a table's rows."""

    def __init__(self, unrelated: Tensor, modality: Modality | None = None) -> None:
        table = modality if isinstance(modality, Row) else None
        self.table = table if table and any(column.categories for column in table.columns) else None
        self.images = unrelated[:DECOYS].float()
        self.mean = self.images.mean(0, keepdim=True)
        self._centred = centred(self.images, self.mean)

    def reidentified(self, originals: Tensor, candidates: Tensor) -> Tensor:
        """For each original, whether some candidate picks it out of the originals and decoys by centred correlation.

        This finds leaks that PSNR and SSIM call safe: a candidate may look like noise and still point to one patient.
        """
        guesses = centred(candidates, self.mean)
        return singled_out(guesses @ centred(originals, self.mean).T, guesses @ self._centred.T).any(0)

    def are_copies(self, originals: Tensor, others: Tensor) -> Tensor:
        """Of each pair. Among one-hot inputs a wrong number hardly lowers the PSNR, so all cells must be right too."""
        is_close = psnr(originals, others) > RECOVERED_DB
        return is_close if self.table is None else is_close & self.table.right_cells(originals, others).all(1)

    def has_copies(self, originals: Tensor) -> Tensor:
        """For each original, whether a decoy would pass for its exact copy, as in a table of few columns or values.

        A detailed one that is there once or twice is the same record, held out as well, and no lucky guess.
        """
        rows, decoys = originals.flatten(1), self.images.flatten(1)
        reach = math.sqrt(rows.shape[1] * 10 ** (-RECOVERED_DB / 10))
        copies = torch.cat([self._copies(some, torch.cdist(some, decoys) < reach) for some in rows.split(ROWS_AT_ONCE)])
        is_detailed = rows.sort(1).values.diff(dim=1).count_nonzero(1) >= DETAILED_VALUES
        return copies > torch.where(is_detailed, 2, 0)

    def _copies(self, rows: Tensor, is_near: Tensor) -> Tensor:
        if self.table is not None:
            cells = zip(self.table.columns, self.table.cells(rows).T, self.table.cells(self.images).T, strict=True)
            for column, own, decoys in cells if is_near.any() else ():
                is_near = is_near & column.agree(own[:, None], decoys)
        return is_near.sum(1)

    def lookalikes(self, originals: Tensor, people: Tensor | None = None) -> int:
        """How many originals are more like another original than like any decoy, as those of one scanner are.

        Originals with the same number in `people` are one person's, and do not count as each other's lookalikes.
        """
        own, people = centred(originals, self.mean), torch.arange(len(originals)) if people is None else people
        count = 0
        for some, theirs in zip(own.split(ROWS_AT_ONCE), people.split(ROWS_AT_ONCE), strict=True):
            nearest_original = (some @ own.T).masked_fill_(theirs[:, None] == people, -2).amax(1)
            count += int((nearest_original >= (some @ self._centred.T).amax(1)).sum())
        return count

    def chance(self, originals: int, guesses: int) -> float:
        """Of an original being picked by guesses that each take one image at random."""
        return 1 - (1 - 1 / (originals + len(self.images))) ** guesses


@dataclass(frozen=True)
class Reconstructions:
    """One row an original. An original without a candidate has the mean image, so means cover every image."""

    originals: Tensor
    images: Tensor
    matched: Tensor
    psnr: Tensor
    reidentified: Tensor
    recovered: Tensor

    @classmethod
    def of(cls, originals: Tensor, candidates: Tensor, gallery: Gallery, guesses: Tensor | None = None) -> Self:
        """`guesses` are tried for re-identification in place of the candidates, and may include uncertain ones."""
        originals, candidates = originals.float(), candidates.float().nan_to_num().clamp(0, 1)
        guesses = candidates if guesses is None else guesses.float().nan_to_num().clamp(0, 1)
        chosen = match(originals, candidates)
        images = torch.cat([candidates, gallery.mean])[chosen]
        picked = gallery.reidentified(originals, guesses)
        recovered = gallery.are_copies(originals, images) & (chosen >= 0)
        return cls(originals, images, chosen >= 0, psnr(originals, images), picked, recovered)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, column.name) for part in parts]) for column in fields(cls)))

    def rows(self, chosen: Tensor) -> Self:
        return type(self)(*(getattr(self, column.name)[chosen] for column in fields(self)))


@dataclass(frozen=True)
class Measures:
    """What an original and its reconstruction are measured by.

    Args:
        modality: Says how alike two inputs are.
        lpips: From `load_lpips`. It compares the modality's pictures.
        classifier: Maps inputs to predicted labels.
        labels: The originals'.
    """

    modality: Modality
    lpips: Distance | None = None
    classifier: Classifier | None = None
    labels: Tensor | None = None

    def of(self, found: Reconstructions, *, most_lpips: int | None = None) -> dict[str, Tensor]:
        """Each pair's. LPIPS is slow, and is taken of at most `most_lpips` pairs, evenly spaced."""
        measured = {"recovered": found.recovered, "reidentified": found.reidentified}
        measured |= {"psnr": found.psnr} | self.modality.likeness(found.originals, found.images)
        if self.lpips is not None:
            some = slice(None, None, math.ceil(len(found.images) / (most_lpips or len(found.images))))
            measured["lpips"] = self.lpips(*map(self.modality.pictures, (found.originals[some], found.images[some])))
        if self.classifier is not None and self.labels is not None:
            is_right = self.classifier(found.images) == self.labels
            measured["classifier_accuracy"] = is_right.view(len(is_right), -1).double().mean(1)
        return measured


@dataclass(frozen=True)
class Scores:
    """Each image's scores by measure, and the floors that they stand beside."""

    reconstructions: Reconstructions
    per_image: dict[str, Tensor]
    floors: dict[str, float] = field(default_factory=dict)
    """The best that the mean image, unrelated images, one constant answer or guesses made from noise score."""

    @classmethod
    def of(cls, found: Reconstructions, blind: Sequence[Reconstructions], chance: float, measures: Measures) -> Self:
        baselines = [measures.of(guess, most_lpips=LPIPS_FLOOR_IMAGES) for guess in blind]
        floors = {
            name: (min if name == "lpips" else max)(_mean(own[name]) for own in baselines) for name in baselines[0]
        }
        if "classifier_accuracy" in floors and (labels := measures.labels) is not None:
            floors["classifier_accuracy"] = max(floors["classifier_accuracy"], _mean(labels == labels.mode(0).values))
        return cls(found, measures.of(found), floors | {"reidentified": chance})

    def means(self) -> dict[str, float]:
        """Each measure's mean, its floor as NAME_floor, and the shares of LPIPS below 0.01, 0.35, 0.5 and above."""
        means: dict[str, float] = {}
        for name, values in self.per_image.items():
            means |= {name: _mean(values), f"{name}_floor": self.floors[name]}
        if "lpips" in self.per_image:
            means |= {f"lpips_tier/{tier}": share for tier, share in tier_shares(self.per_image["lpips"]).items()}
        return means


def blind_reconstructions(originals: Tensor, gallery: Gallery, tries: int = 0) -> list[Reconstructions]:
    """What no information gives: the mean image, and the best match among unrelated images.

    There are as many of those as the attack had `tries`, and at least one for each original.
    """
    nothing, unrelated = originals[:0], gallery.images[: max(len(originals), tries)]
    return [Reconstructions.of(originals, guesses, gallery, nothing) for guesses in (nothing, unrelated)]


def score_reconstructions(
    originals: Tensor,
    candidates: Tensor,
    *,
    unrelated: Tensor,
    lpips: Distance | None = None,
    classifier: Classifier | None = None,
    labels: Tensor | None = None,
) -> Scores:
    """Scores an attack's candidates, in any order and number, against one client's images.

    Args:
        unrelated: Images of the same kind that the client does not hold. They give the floors and the decoys.
        lpips: From `load_lpips`.
        classifier: Maps images to predicted labels, to compare with the originals' `labels`.
    """
    gallery = Gallery(unrelated)
    found, chance = Reconstructions.of(originals, candidates, gallery), gallery.chance(len(originals), len(candidates))
    measures = Measures(modality_of(originals.shape[1:]), lpips, classifier, labels)
    return Scores.of(found, blind_reconstructions(originals, gallery, len(candidates)), chance, measures)


def _mean(values: Tensor) -> float:
    return float(values.double().mean())
