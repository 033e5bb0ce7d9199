"""The members and non-members that an attack is tested on. Which is which is known only to the scorer."""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fl_lightning import FederatedData, Setup, Stream, inputs_of, labels_of
from fl_lightning.callbacks.attacks.examples import collated_positions
from fl_lightning.callbacks.attacks.text.feeding import ids_in
from fl_lightning.toolkit.data import Samples

RECORDS_PER_PATIENT = 8
"""The most that are scored."""

Unit = tuple[Hashable, list[int]]
"""A record or a patient: its class, and the positions of its records of that class."""
Strata = Callable[[Tensor], Tensor]
"""For a batch's labels, what members and non-members are matched by."""


def strata_of(setup: Setup, public: Samples) -> Strata | None:
    """The labels themselves where they are whole numbers that repeat, as classes do, and else what the task says."""
    if (labels := labels_of(batch := public.head(256).whole())) is None or not labels.ndim:
        return None
    if labels.ndim == 2 and _are_of_tokens(labels, batch):
        return None
    if labels.ndim <= 2 and not (labels.float() % 1).any() and len(labels.unique(dim=0)) < 0.8 * len(labels):
        return torch.clone
    return None if setup.task is None else setup.task.objective.strata


def _are_of_tokens(labels: Tensor, batch: Any) -> bool:
    """Next tokens, or a mask that stands in for labels. Padded to each batch's own length, no two would match."""
    return (ids := ids_in(batch)) is not None and ids.shape == labels.shape and not labels.is_floating_point()


@dataclass(frozen=True)
class Targets:
    """Pairs of a member and a non-member of the same class: a site's mix of classes must not pass for membership.

    Args:
        parts: Each client's members, and then each one's non-members, beside the client's number.
        units: For each example in that order, the number of its record or patient. The members' come first.
        pair_clients: For each pair, the client.
        other_ids: For each pair, a number for the non-member within the set that it was drawn from.
        patients: Whether the units are patients.
        fingerprint: The pairs' classes, which tell whether stored scores belong to these targets.
    """

    parts: list[tuple[int, Samples]]
    units: Tensor
    pair_clients: Tensor
    other_ids: Tensor
    patients: bool
    fingerprint: str

    @classmethod
    def of(cls, data: FederatedData, clients: Sequence[int], most: int, stream: Stream, strata: Strata | None) -> Self:
        """A client's own test split is the fairest comparison. Without any, the global test set is dealt out."""
        own = [client for client in clients if client in data.client_tests]
        chosen = [(own or clients)[index] for index in stream.permutation(len(own or clients))[:most].tolist()]
        known = [patients for samples in data.clients if (patients := samples.people) is not None]
        trained = torch.cat(known) if len(known) == len(data.clients) else None
        pools = [data.client_tests[client] for client in chosen] if own else _dealt_out(data, len(chosen), stream)
        trained = trained if all(pool.patients is not None for pool in pools) else None
        share = math.ceil(most / len(chosen))
        sides: tuple[list, list] = ([], [])
        sizes, pair_clients, classes, other_ids = [], [], [], []
        for client, pool in zip(chosen, pools, strict=False):
            if trained is not None and pool.people is not None:
                pool = pool.subset(torch.where(~torch.isin(pool.people, trained))[0])
            if not len(pool) or not len(data.clients[client]):
                continue
            sets = data.clients[client], pool
            members, others = (_units(given, 4 * share, stream, trained is not None, strata) for given in sets)
            pairs = _paired(members, others)[:share]
            kept = [member for _, member, _ in pairs], [other for _, _, other in pairs]
            for side, samples in enumerate(sets):
                positions = [position for unit in kept[side] for position in unit]
                sides[side].append((client, samples.subset(torch.tensor(positions, dtype=torch.long))))
            sizes += [len(pair[1]) for pair in pairs]
            pair_clients += [client] * len(pairs)
            classes += [pair[0] for pair in pairs]
            ids = pool.people if trained is not None and pool.people is not None else pool.indices
            other_ids += [int(ids[other[0]]) for _, _, other in pairs]
        return cls(
            parts=[(client, samples) for side in sides for client, samples in side if len(samples)],
            units=torch.arange(2 * len(sizes)).repeat_interleave(torch.tensor(sizes * 2, dtype=torch.long)),
            pair_clients=torch.tensor(pair_clients, dtype=torch.long),
            other_ids=torch.tensor(other_ids, dtype=torch.long),
            patients=trained is not None,
            fingerprint=hashlib.blake2b(repr((classes, sizes)).encode(), digest_size=8).hexdigest(),
        )

    def scores(
        self, score: Callable[[Samples], Tensor], clients: Collection[int] | None = None, *, in_any_batch: bool = False
    ) -> Tensor:
        """An attacker's score for each example. It is 0 for those that were paired at other clients than these."""
        is_wanted = [clients is None or client in clients for client, _ in self.parts]
        sets: list[Samples] = []
        for _, samples in itertools.compress(self.parts, is_wanted):
            if in_any_batch and sets and (joined := sets[-1].followed_by(samples)):
                sets[-1] = joined
            else:
                sets.append(samples)
        sizes = torch.tensor([len(samples) for _, samples in self.parts], dtype=torch.long)
        rows = torch.tensor(is_wanted, dtype=torch.bool).repeat_interleave(sizes)
        scores = torch.zeros(len(rows), dtype=torch.float64)
        if sets:
            scores[rows] = torch.cat([score(samples).double().cpu() for samples in sets])
        return scores.nan_to_num()

    def one_of_each_unit(self, most: int) -> tuple[list[Samples], list[Samples]]:
        """The first example of each member and of each non-member, for up to so many pairs, evenly spread."""
        places = [(samples, position) for _, samples in self.parts for position in range(len(samples))]
        pairs, firsts = len(self.pair_clients), torch.searchsorted(self.units, torch.arange(2 * len(self.pair_clients)))
        members, others = (
            [places[row][0].subset(torch.tensor([places[row][1]])) for row in rows]
            for rows in firsts.view(2, pairs)[:, :: math.ceil(pairs / most)].tolist()
        )
        return members, others

    def split(self, scores: Tensor, clients: Collection[int]) -> tuple[Tensor, Tensor]:
        """The mean score of each member and of each non-member, for the pairs at these clients."""
        totals = torch.zeros(2 * len(self.pair_clients), dtype=torch.float64).index_add(0, self.units, scores.cpu())
        members, others = (totals / self.units.bincount(minlength=len(totals))).view(2, len(self.pair_clients))
        wanted = torch.isin(self.pair_clients, torch.tensor(list(clients), dtype=torch.long))
        return members[wanted], others[wanted]


def _dealt_out(data: FederatedData, shares: int, stream: Stream) -> list[Samples]:
    test, public = data.test, data.public
    if not test:
        return []
    # A Trainer without a validation loader lends its training examples for both, and those are no non-members.
    if public and len(test) > 1 and torch.equal(*(inputs_of(given.head(2).whole()) for given in (test, public))):
        return []
    if (patients := test.patients) is None:
        return [test.subset(part) for part in stream.permutation(len(test)).tensor_split(shares)]
    numbers = patients.unique(return_inverse=True)[1]
    hands = stream.permutation(int(numbers.max()) + 1)[numbers] % shares
    return [test.subset(torch.where(hands == hand)[0]) for hand in range(shares)]


def _units(samples: Samples, most: int, stream: Stream, by_patient: bool, strata: Strata | None) -> list[Unit]:
    """So many records or patients, at random."""
    order, patients = stream.permutation(len(samples)).tolist(), samples.patients
    owners = patients.tolist() if by_patient and patients is not None else range(len(samples))
    records: dict[int, list[int]] = {}
    for position in order:
        records.setdefault(owners[position], []).append(position)
    groups = [positions[:RECORDS_PER_PATIENT] for positions in list(records.values())[:most]]
    drawn = torch.tensor([position for group in groups for position in group])
    listed = drawn[collated_positions(samples.subset(drawn))].tolist()
    collated = set(listed)
    groups = [kept for group in groups if (kept := [position for position in group if position in collated])]
    class_of = dict(zip(listed, classes_of(samples.subset(torch.tensor(listed)), strata), strict=True))
    commonest = [Counter(map(class_of.get, group)).most_common(1)[0][0] for group in groups]
    return [
        (label, [position for position in group if class_of[position] == label])
        for label, group in zip(commonest, groups, strict=True)
    ]


def classes_of(samples: Samples, strata: Strata | None) -> list[Hashable]:
    """Each example's stratum. Without any, all examples count as of one."""
    classes: list[Hashable] = []
    for positions in torch.arange(len(samples)).split(256):
        labels = labels_of(samples.batch(positions))
        if strata is None or labels is None or labels.shape[:1] != positions.shape:
            return [()] * len(samples)
        classes += map(tuple, strata(labels).reshape(len(positions), -1).tolist())
    return classes


def _paired(members: Sequence[Unit], others: Sequence[Unit]) -> list[tuple[Hashable, list[int], list[int]]]:
    """Both of a pair keep equally many records, so that their number gives nothing away either."""
    waiting: dict[Hashable, list[list[int]]] = {}
    for label, positions in others:
        waiting.setdefault(label, []).append(positions)
    pairs = [(label, positions, waiting[label].pop()) for label, positions in members if waiting.get(label)]
    return [(label, member[: len(other)], other[: len(member)]) for label, member, other in pairs]
