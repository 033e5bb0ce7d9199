"""The data that a federation runs on: each client's examples, and the held-out sets."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.data.samples import Arrays, ArraySamples, HeldOutLoaders, Samples
from fl_lightning.errors import UserError
from fl_lightning.privacy.held_out import HeldOutBudget
from fl_lightning.tasks import Task

MIN_PUBLIC = 100
"""The size that a public split has at least, unless fewer than 150 examples are held out."""
FEWEST_PUBLIC = 10
"""The fewest examples that attacks can start from."""
Shape = tuple[int, ...]
ChooseShape = Callable[[Sequence[Shape]], Shape | None]
"""From the shapes that inputs may have, the best first, to one that the model takes."""


@dataclass(kw_only=True)
class FederatedData:
    """Each client's examples, and the held-out sets."""

    clients: Sequence[Samples]
    test: Samples | None = None
    public: Samples | None = None
    """The attackers' side knowledge. No client holds it, and `test` leaves it out."""
    decoys: Samples | None = None
    """What reconstructions are told from, where `test` holds training records: the rest of it."""
    client_tests: dict[int, Samples] = field(default_factory=dict)
    site_names: Sequence[str] = ()
    held_out_sites: Sequence[str] = ()
    """The names behind the test examples' `sites`, whether or not those are the clients."""
    task: Task | None = None
    declares_task: bool = False
    """Whether the user named the task. Else it is what the files imply, and a module may have another job."""
    medical: bool = False
    private: bool = True
    """Whether these are the user's own examples rather than a published data set."""
    validation: Samples | None = None
    """The examples that a threshold is chosen on."""
    whole_test: Samples | None = None
    """The test set before the public split was cut from it."""
    whole_client_tests: dict[int, Samples] = field(default_factory=dict)
    """Likewise, for the clients' own test sets."""
    loaders: HeldOutLoaders = field(default_factory=HeldOutLoaders)
    """Where the module's own validation and test steps run, whatever was cut from the held-out sets."""
    attacked: bool = True
    """Whether an attack may use the public split."""
    preprocessing: dict[str, Any] | None = None
    """How the files became inputs, in plain values that are stored with the model."""
    decided_by_training: str | None = None
    """What the training examples decided about reading the data, and the remedy. No guarantee covers that."""
    miscounted: str | None = None
    """Why one patient may count as several."""
    unread_text: Sequence[str] = ()
    """A table's columns of free text that no setting names, and that the model therefore cannot learn from."""
    held_out: Samples | None = None
    """The examples that class weights and a projection are fitted on: all of the validation set, or of the test set."""
    held_out_is_public: bool = False
    fits_preprocessing: bool = False
    """Whether held-out examples have a say in the preprocessing."""
    budget: HeldOutBudget = field(default_factory=HeldOutBudget)
    """Pays for what is fitted on them under a guarantee."""
    data_id: str = field(default_factory=secrets.token_hex)
    """The same while the data stays loaded. By a digest, whether statistics are reused would hang on each person."""
    refit: "Callable[[FederatedData, ChooseShape], None] | None" = None
    """Reads the examples again as `budget` calls for."""
    trained_on: dict[tuple, list[Tensor]] = field(default_factory=dict, repr=False)
    """Masks of the training records in held-out sets. An audit starts many runs, which need not each read all."""
    is_covered: bool = False
    """Whether `budget` was opened for the model that was built on this data, so that a fit is to go on with it."""

    @property
    def holds_out_few(self) -> bool:
        """Then the public split is a makeshift for the attacks, and all else takes the test set whole."""
        return self.public is not None and len(self.public) < MIN_PUBLIC

    def reported_tests(self) -> tuple[Samples | None, dict[int, Samples]]:
        """What the global model is scored on: the whole test sets, so that figures compare with published ones.

        Only a large benchmark that is under attack leaves the public split out, to be scored as the attacker's copy is.
        """
        if self.whole_test is None or (self.attacked and not self.medical and not self.holds_out_few):
            return self.test, self.client_tests
        return self.whole_test, self.client_tests | self.whole_client_tests

    @property
    def reported_sites(self) -> Sequence[str]:
        """The names under which the clients' own test sets are reported. Empty where the clients are no sites."""
        return self.site_names or self.loaders.site_names

    def tests_by_site(self) -> dict[str, Samples]:
        """The reported test sets by the name of each site, also where the sites are pooled or not all clients."""
        test, tests = self.reported_tests()
        named = {self.reported_sites[client]: tests[client] for client in tests if self.reported_sites}
        return named | self.tests_of_other_sites(test)

    def tests_of_other_sites(self, test: Samples | None) -> dict[str, Samples]:
        """The parts of a test set that come from sites which are no clients."""
        if not test or not self.held_out_sites or (sites := test.sites) is None:
            return {}
        rows = {name: torch.where(sites == site)[0] for site, name in enumerate(self.held_out_sites)}
        return {name: test.subset(own) for name, own in rows.items() if len(own) and name not in self.site_names}

    def sets(self) -> list[Samples]:
        """The clients' sets and the held-out ones. `whole_test` is `test` and `public` again, and is left out."""
        every = [*self.clients, self.test, self.public, *self.client_tests.values(), self.validation]
        return [samples for samples in every if samples is not None]

    def summed_sets(self) -> list[Samples]:
        """The held-out examples that statistics are fitted on."""
        return [samples for samples in (self.held_out, self.validation) if samples is not None]

    def arrays(self) -> list[Arrays]:
        """The distinct tensors behind all the sets."""
        return list(dict.fromkeys(part.arrays for part in self.sets() if isinstance(part, ArraySamples)))


@runtime_checkable
class Federable(Protocol):
    """A data module that can share its training set out."""

    def federate(self, clients: int, seed: int) -> FederatedData: ...


def public_size(held_out: int) -> int:
    """How many of so many held-out examples become public: a fifth, from 100 to 500, if 50 are left to test on."""
    return min(max(held_out // 5, MIN_PUBLIC), 500) if held_out >= MIN_PUBLIC + 50 else 0


def take_public(validation: Samples | None, test: Samples | None) -> tuple[Samples | None, Samples | None]:
    """The public split and the test set. The public one comes from the validation set if that is large enough."""
    if test is None:
        validation, test = None, validation
    # Of a small test set, half is kept for the attacks' decoys and non-members.
    size = (public_size(len(test)) or len(test) // 2) if test is not None else 0
    if validation is not None and len(validation) >= min(max(size, FEWEST_PUBLIC), MIN_PUBLIC):
        return validation.subset(_fixed_order(len(validation))[:500]), test
    if test is None or size < FEWEST_PUBLIC:
        return None, test
    order = _fixed_order(len(test))
    if (patients := test.patients) is not None:
        order = hash_fractions(patients, "public").argsort(stable=True)
        # The cut moves on to the end of the patient whom it would divide.
        size = int(torch.isin(patients, patients[order[:size]]).sum())
        if size == len(test):
            return None, test
    return test.subset(order[:size]), test.subset(order[size:].sort().values)


def check_enough(samples: int, clients: int, unit: str = "samples") -> None:
    if clients > samples:
        raise UserError(f"more clients ({clients}) than training {unit} ({samples}); lower federation.clients")


def hash_fractions(keys: Tensor, salt: str) -> Tensor:
    """A number in [0, 1) for each key. It looks random, and no other key has a say in it."""
    digests = (hashlib.blake2b(f"{salt} {key}".encode(), digest_size=6).digest() for key in keys.tolist())
    return torch.tensor([int.from_bytes(digest) / 2**48 for digest in digests], dtype=torch.float64)


def rows_of_patients(groups: Sequence[Tensor], patient_of_row: Tensor) -> list[Tensor]:
    """The rows of each group of patients. The groups hold each of the patients 0 to n - 1 once."""
    group_of_patient = torch.empty(sum(map(len, groups)), dtype=torch.long)
    for number, group in enumerate(groups):
        group_of_patient[group] = number
    group_of_row = group_of_patient[patient_of_row]
    return list(group_of_row.argsort(stable=True).split(group_of_row.bincount(minlength=len(groups)).tolist()))


def iid_shares(train: Samples, clients: int, seed: int) -> Sequence[Tensor]:
    """Random shares of equal size: of patients where they are known, and else of examples."""
    stream = Streams(seed).shared("partition")
    if (patients := train.patients) is None:
        check_enough(len(train), clients)
        return stream.permutation(len(train)).tensor_split(clients)
    distinct, patient_of_row = patients.unique(return_inverse=True)
    check_enough(len(distinct), clients, "patients")
    return rows_of_patients(stream.permutation(len(distinct)).tensor_split(clients), patient_of_row)


def check_patients_apart(data: FederatedData) -> None:
    """Refuses held-out examples of a patient who is trained on: they would flatter the model and hide membership."""
    trained = [patients for client in data.clients if (patients := client.people) is not None]
    for held_out in (data.test, data.public, data.validation):
        if not trained or held_out is None or (patients := held_out.people) is None:
            continue
        if (shared := torch.isin(patients, torch.cat(trained))).any():
            raise UserError(
                f"{len(patients[shared].unique())} patients are in two splits: item {held_out.indices[shared][0]} of"
                " the held-out dataset belongs to a patient of the training set. Split by patient"
            )


def _fixed_order(count: int) -> Tensor:
    """The same for every seed, so that runs are tested on the same examples."""
    return Streams(0).shared("public").permutation(count)
