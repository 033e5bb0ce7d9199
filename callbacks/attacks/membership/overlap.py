"""Finds the held-out examples that were trained on. As non-members, they would hide any leak."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch

from fl_lightning import FederatedData, Stream
from fl_lightning.callbacks.attacks.examples import Transferred
from fl_lightning.toolkit.data import ArraySamples, Copies, DatasetSamples, Samples, source_ids

FIRST_READ = 5000
"""So many training and held-out examples are compared first. The others are read only if these overlap."""
FEWEST_DIFFERENT = 0.2
"""Where a smaller share of the training records differ, as in a table of a few categories, they are alike by chance."""
MOST_LOST, ENOUGH_NON_MEMBERS, ENOUGH_PUBLIC = 0.2, 200, 32


@dataclass(frozen=True)
class Disjoint:
    """Members and non-members that have no record in common.

    Args:
        data: The members, and the held-out sets.
        public: The attacker's reference examples. Where too few are new to the model, all of them.
        is_depleted: Whether so many examples had to go that a failed attack says nothing.
    """

    data: FederatedData
    public: Samples
    is_depleted: bool = False


def without_overlap(data: FederatedData, public: Samples, training: Sequence[Samples], stream: Stream) -> Disjoint:
    """`training` holds all that is trained on, of which `data.clients` may be the part that a Trainer has shown."""
    training = [samples for samples in training if len(samples)]
    held_out = [samples for samples in (public, data.test, *data.client_tests.values()) if samples]
    if not training or not _may_overlap(training, held_out, stream):
        return Disjoint(data, public)
    members = [samples for samples in data.clients if len(samples)]
    masks = iter(_unusable(training, held_out, members))

    def rest_of(samples: Samples) -> Samples:
        """To be called in the order of the masks."""
        return samples.subset(torch.from_numpy(np.flatnonzero(~next(masks)))) if len(samples) else samples

    new_public, test = rest_of(public), data.test and rest_of(data.test)
    client_tests = {client: rest_of(samples) for client, samples in data.client_tests.items()}
    rest = replace(data, test=test, client_tests=client_tests, clients=list(map(rest_of, data.clients)))
    return Disjoint(rest, new_public if len(new_public) >= ENOUGH_PUBLIC else public, _is_depleted(data, rest))


def _is_depleted(before: FederatedData, after: FederatedData) -> bool:
    pools = zip(*(data.client_tests.values() or [data.test or ()] for data in (before, after)), strict=True)
    few_left = [(whole, rest) for whole, rest in pools if len(rest) < ENOUGH_NON_MEMBERS]
    members = zip(before.clients, after.clients, strict=True)
    return any(len(rest) < (1 - MOST_LOST) * len(whole) for whole, rest in (*few_left, *members))


def _may_overlap(training: Sequence[Samples], held_out: Sequence[Samples], stream: Stream) -> bool:
    if max(sum(map(len, training)), sum(map(len, held_out))) <= FIRST_READ:
        return True
    if np.isin(_stored(held_out), _stored(training)).any():
        return True
    return any(mask.any() for mask in _unusable(_sampled(training, stream), _sampled(held_out, stream), []))


def _sampled(sets: Sequence[Samples], stream: Stream) -> list[Samples]:
    total = sum(map(len, sets))
    return [
        samples.subset(stream.permutation(len(samples))[: 1 + FIRST_READ * len(samples) // total]) for samples in sets
    ]


def _stored(sets: Sequence[Samples]) -> np.ndarray:
    return np.concatenate([source_ids(samples) for samples in sets])


def _unusable(training: Sequence[Samples], held_out: Sequence[Samples], members: Sequence[Samples]) -> list[np.ndarray]:
    """A mask for each held-out set, and then for each set of members."""
    sets = [*training, *held_out, *members]
    if not all(isinstance(samples, ArraySamples | DatasetSamples) for samples in (*training, *held_out)):
        # A stock Trainer's held-out examples are kept as batches, which only other batches compare with.
        sets = [Transferred(samples, lambda batch: batch) for samples in sets]
    copies, ends = Copies(sets), np.cumsum([sum(map(len, training)), sum(map(len, held_out))])
    trained, held, member = np.split(np.concatenate(copies.record_ids), ends)
    is_distinctive = np.split(np.array([content.is_distinctive for content in chain(*copies.contents)]), ends)
    stored, first_uses = np.unique(_stored(training), return_index=True)
    records, counts = np.unique(trained[first_uses], return_counts=True)
    is_equal = np.isin(held, records)
    is_copy = (is_equal & is_distinctive[1]) | np.isin(_stored(held_out), stored)
    drops_equal_rows = (is_equal & ~is_copy).any() and len(records) >= FEWEST_DIFFERENT * len(stored)
    # Rows that are equal by chance are the common ones. If only non-members lost them, that would pass for a leak.
    has_twin = np.isin(member, records[counts > 1]) & ~is_distinctive[2]
    unusable = np.concatenate([is_copy | (is_equal & drops_equal_rows), has_twin & drops_equal_rows])
    return np.split(unusable, np.cumsum([len(samples) for samples in (*held_out, *members)])[:-1])
