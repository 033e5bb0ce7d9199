"""What an attack rebuilt, what that is compared with, and the comparison."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from fl_lightning import (
    Samples,
    Scoring,
    leakage,
)
from fl_lightning.callbacks.attacks.knowledge import PixelRange
from fl_lightning.leakage.matching import DECOYS

SPREADS = 8
"""Numbers other than pixels are scored on a scale of so many standard deviations."""
COHORT = -1
"""Stands for a client's number where candidates come from a sum."""


@dataclass(frozen=True)
class Candidates:
    """What one setting of an attack made of one client, or of a sum. It holds no ground truth.

    Args:
        images: On the scale of their `Subject`, the most trusted first.
        trusted: So many count as reconstructions.
        from_noise: What the same procedure makes of an update that is noise alone.
        guesses: So many count for re-identification, where each try raises the floor. None: all.
        clients: Whose examples they may be, if they come from a sum.
    """

    images: Tensor
    trusted: int
    from_noise: Tensor | None = None
    guesses: int | None = None
    clients: Sequence[int] = ()


@dataclass(frozen=True)
class Attempt:
    """One setting of an attack: its candidates by client, and the replay that they come from."""

    name: str
    candidates: Mapping[int, Candidates]
    replay: str | None = None


@dataclass(frozen=True)
class Subject:
    """What candidates are reconstructions of, as (N, C, H, W) in [0, 1].

    Args:
        kind: The inputs, as images or rows of numbers, or the features that a layer makes of them.
        read: Gives it for some examples.
        scaled: Gives it for values in the model's own units.
        pixels: The range of the inputs, if those are images.
    """

    kind: Literal["images", "rows", "features"]
    read: Callable[[Samples], Tensor]
    scaled: Callable[[Tensor], Tensor]
    pixels: PixelRange | None = None

    @classmethod
    def images(cls, pixels: PixelRange) -> Self:
        return cls("images", pixels.images, pixels.to_unit, pixels)

    @classmethod
    def vectors(cls, kind: Literal["rows", "features"], values: Callable[[Samples], Tensor], like: Samples) -> Self:
        """A table's columns each have their own unit. Features share one, since some of them hardly vary."""
        spread, mean = torch.std_mean(values(like.head(DECOYS)).flatten(1).double(), dim=0, correction=0)
        typical = float(spread.square().mean().sqrt()) or float(mean.abs().max()) or 1.0
        spread = spread.where((spread > 0) & (kind == "rows"), typical)

        def scaled(vectors: Tensor) -> Tensor:
            return (0.5 + (vectors.flatten(1) - mean) / (SPREADS * spread)).float().clamp(0, 1)[:, None, None]

        return cls(kind, lambda samples: scaled(values(samples)), scaled)


@dataclass(frozen=True)
class Scored:
    """An attempt beside the ground truth."""

    attempt: Attempt
    truth: dict[int, list[Samples]]
    found: dict[int, leakage.Reconstructions]
    every: leakage.Reconstructions
    floor: float
    """The share that its guesses pick out when they are made from noise."""
    chance: float


def score(scoring: Scoring, attempt: Attempt, subject: Subject, crowd: leakage.Crowd) -> Scored | None:
    truth, found, from_noise, odds = {}, {}, [], []
    for client, own in attempt.candidates.items():
        used = [samples for owner in own.clients or [client] if (samples := scoring.trained_on(owner, attempt.replay))]
        if not used:
            continue
        originals, guesses = torch.cat([subject.read(samples) for samples in used]), own.images[: own.guesses]
        truth[client] = used
        found[client] = leakage.Reconstructions.of(originals, own.images[: own.trusted], crowd, guesses)
        odds += [crowd.chance(len(originals), len(guesses))] * len(originals)
        if own.from_noise is not None:
            from_noise.append(crowd.reidentified(originals, own.from_noise))
    if not found:
        return None
    every, chance = leakage.Reconstructions.joined(list(found.values())), sum(odds) / len(odds)
    return Scored(attempt, truth, found, every, share(torch.cat(from_noise)) if from_noise else chance, chance)


def share(flags: Tensor) -> float:
    return float(flags.double().mean())
