"""Records, which are what a data set returns: those of the current batch, and who holds which."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.utils.data import default_collate

from fl_lightning.engine.data.copies import Copies, storage_ids
from fl_lightning.engine.data.samples import ArraySamples, Samples
from fl_lightning.engine.data.sampling import Batching
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

FEWEST_DIFFERENT = 0.2
"""Where a smaller share of the records differ, they are more likely alike by chance than copied."""
DIFFERENT_PEOPLE = (
    "If identical rows are different people, say so: by a patient column or data.patient_ids=per_row, or for your own"
    " datasets by an attribute `patients` that holds another id for every row of every split."
)
Holding = tuple[tuple[int, int], ...]
"""Where one record or patient is: pairs of a client and the number of its examples there."""


@dataclass(frozen=True)
class Records:
    """The records of the current batch, to be batched again in any choice.

    Args:
        samples: The records, already loaded.
        prepare: Does to a collated batch all that is done before `training_step` gets it.
        patients: Each record's patient, where whole patients were drawn.
        has_hooks: Whether `prepare` calls the user's hooks, which may do anything to a batch or to the module.
    """

    samples: Samples
    prepare: Callable[[Any], Any]
    patients: Tensor | None = None
    has_hooks: bool = False

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def in_rows(self) -> bool:
        """Whether a batch is known to hold each record as one row, so that none has to be collated alone."""
        stacks = isinstance(self.samples, ArraySamples) or getattr(self.samples, "collate", None) is default_collate
        return stacks and not self.has_hooks

    def batch(self, positions: Sequence[int]) -> Any:
        """What `training_step` would get if the loader had drawn just these."""
        return self.prepare(self.samples.batch(torch.tensor(positions, dtype=torch.long)))

    def unscaled_batch(self, positions: Sequence[int]) -> Any:
        """As `batch`, but it may leave stored pixels as uint8, for a reader that scales them by itself."""
        if type(self.samples) is not ArraySamples or self.has_hooks:
            return self.batch(positions)
        return self.prepare(self.samples.take(self.samples.indices[torch.tensor(positions, dtype=torch.long)]))


@dataclass(frozen=True)
class Holdings:
    """How the protected units are spread over the clients.

    Args:
        units: How many distinct records or patients there are.
        patterns: Enough holdings to cover every unit: each client's own with the most examples, and each shared one.
        aliases: The most patient ids that one person has at one client. Each of them is drawn on its own.
    """

    units: int
    patterns: Sequence[Holding]
    aliases: int = 1

    @classmethod
    def of(cls, ids_by_client: Sequence[np.ndarray]) -> Self:
        """From a number for the unit behind each of each client's examples."""
        ids = np.concatenate(ids_by_client)
        clients = np.repeat(np.arange(len(ids_by_client)), [len(own) for own in ids_by_client])
        _, unit_of, counts = np.unique(ids, return_inverse=True, return_counts=True)
        repeated = counts[unit_of] > 1
        holders: dict[int, Counter[int]] = defaultdict(Counter)
        for unit, client in zip(unit_of[repeated].tolist(), clients[repeated].tolist(), strict=True):
            holders[unit][client] += 1
        found = {tuple(sorted(counted.items())) for counted in holders.values()}
        most = dict.fromkeys(range(len(ids_by_client)), 1) | dict(sorted(only[0] for only in found if len(only) == 1))
        return cls(len(counts), [*((pair,) for pair in most.items()), *sorted(h for h in found if len(h) > 1)])

    @property
    def most_examples(self) -> int:
        """The most examples that one unit has, over all the clients."""
        return max(sum(count for _, count in holding) for holding in self.patterns)


def holdings_of(copies: Copies, batchings: Sequence[Batching], unit: str) -> Holdings | None:
    """Where the clients' examples cannot be seen, each is taken to be a record of its own."""
    if unit == "patient" and copies.patients is None:
        return None
    if not copies.sets:
        return Holdings(sum(work.records for work in batchings), [((client, 1),) for client in range(len(batchings))])
    records = _drawn(copies.record_ids, batchings)
    if unit == "record" or copies.patients is None:
        return Holdings.of(records)
    patients = _drawn(copies.patients, batchings)
    people = people_of_examples(patients, records)
    ids_of_people = [np.unique(np.stack(own), axis=1)[0] for own in zip(people, patients, strict=True)]
    aliases = max(np.unique(own, return_counts=True)[1].max(initial=1) for own in ids_of_people)
    return replace(Holdings.of(people), aliases=int(aliases))


def without_copies(batchings: Sequence[Batching], copies: Copies) -> list[Batching]:
    """Only one of a record's copies is ever drawn. To count them would let one person set everybody's noise."""
    if not copies.sets or not all(batching.poisson for batching in batchings):
        return list(batchings)
    ids = np.concatenate(copies.record_ids)
    is_first = np.zeros(len(ids), dtype=bool)
    is_first[np.unique(ids, return_index=True)[1]] = True
    if is_first.all():
        return list(batchings)
    _check_enough_differ(int(is_first.sum()), copies)
    log.warning(
        "%d of %d training records are identical to others, and are left out so that each person counts once. Weigh"
        " classes in the loss, not by copies. %s",
        (~is_first).sum(),
        len(ids),
        DIFFERENT_PEOPLE,
    )
    by_client = torch.from_numpy(is_first).split([len(own) for own in copies.record_ids])
    return [replace(batching, drawable=own) for batching, own in zip(batchings, by_client, strict=True)]


def _check_enough_differ(different: int, copies: Copies) -> None:
    """A table of a few categories says all that it says by how often a row occurs under each label."""
    stored = len(np.unique(np.concatenate([storage_ids(samples) for samples in copies.sets])))
    labels_disagree = len({content.inputs for own in copies.contents for content in own}) < different
    if labels_disagree and different < FEWEST_DIFFERENT * stored:
        raise UserError(
            f"only {different} of {stored} training records differ. Identical ones count as one person, which would"
            f" leave too little to learn from. {DIFFERENT_PEOPLE}"
        )


def _drawn(ids: Sequence[np.ndarray], batchings: Sequence[Batching]) -> list[np.ndarray]:
    pairs = zip(ids, batchings, strict=True)
    return [own if batching.drawable is None else own[batching.drawable.numpy()] for own, batching in pairs]


def people_of_examples(patients: Sequence[np.ndarray], records: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A number for each example's person. Patient ids that hold the same record name one person."""
    patient_of, record_of = (np.unique(np.concatenate(ids), return_inverse=True)[1] for ids in (patients, records))
    count = len(patient_of)
    links = coo_array((np.ones(count), (patient_of, count + record_of)), shape=(2 * count, 2 * count))
    person_of = connected_components(links, directed=False)[1][patient_of]
    return np.split(person_of, np.cumsum([len(own) for own in patients[:-1]], dtype=int))
