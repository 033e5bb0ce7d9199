"""The imprint attack (Noor, after LOKI): a malicious server reads images out of the aggregated update."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from torch import Tensor

import fl_lightning as fl
from fl_lightning.callbacks.attacks.examples import InputScale
from fl_lightning.callbacks.attacks.imprint.attackers import Attacker, ImprintBuilder
from fl_lightning.callbacks.attacks.imprint.layers import block_of, recover
from fl_lightning.callbacks.attacks.knowledge import Knowledge
from fl_lightning.callbacks.attacks.observations import examples_in
from fl_lightning.callbacks.attacks.reconstruction import MaliciousServerAttack
from fl_lightning.callbacks.attacks.scoring.candidates import Candidates, Subject
from fl_lightning.tasks import Image
from fl_lightning.toolkit.data import Batching
from fl_lightning.toolkit.rounds import tracked

log = logging.getLogger(__name__)

MOST_VALUES = 10**8
"""The limit on clients x bins x pixel values. A run at the limit takes about 6 GiB."""


@dataclass(kw_only=True, eq=False)
class ImprintAttack(MaliciousServerAttack):
    """Hides layers in front of each client's model that copy single inputs into the update, and reads them off.

    Runs at the server, which sees only the sum before its own noise: secure aggregation, shuffling and central DP do
    not stop it. By default it attacks a replay of the round, so training and epsilon are as without it. `strongest`
    replays with several settings and reports the worst leak, at the most exposed site. The means of a round, such as
    `recovered`, are over the cohort. An attack that fails proves nothing.

    Each setting logs `SETTING/recovered` and `SETTING/reidentified`, and `diverged` counts those that broke a replay:

    - `paper`, `rescaled`: the thesis's layers, and the same at a scale that survives several steps. They need images.
    - `additive`: only the bins' weights are trained, which passes clipping, small noise, Adam and weight decay.
    - `tuned`: the same, at an input where all classes are equally likely, for a trained model.
    - `fitted`, `half_fitted`: `tuned`, with rows that fill a quantizer's range, or half of it.
    - `gentle`: `tuned`, at a scale at which noise leaves the bins in place over several batches.

    Example:
        Trainer(max_epochs=1, callbacks=[ImprintAttack()]).fit(module, train_loader, val_loader)
    """

    key = "imprint"

    client: int | None = fl.setting(None, "The victim; null: every site of the cohort", at_least=0)
    max_clients: int = fl.setting(8, "Attack the first round of so many sites, the smallest first", at_least=1)
    bins: int = fl.setting(256, "Slots for one client's images; four for each image is plenty", at_least=1)
    attacker: Literal["strongest", "paper"] = fl.setting("strongest", "Every setting that we have, or the thesis's")
    persistent: bool = fl.setting(False, "Keep the module in during training, as the thesis does, and use no replay")

    @property
    def contract(self) -> fl.Contract:
        return fl.Contract(
            fl.Stage.SUM, needs={fl.Capability.SEVERAL_CLIENTS} if self.persistent else set(), attack=True
        )

    @classmethod
    def audit_settings(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        # A persistent module would change the model whose accuracy the audit reports.
        return {**given, "persistent": False}

    def on_federation_start(self, setup: fl.Setup) -> None:
        self._start(Knowledge.of(setup).with_real_inputs(self.key))
        self._leaks.means_over_cohort = True
        self._subject = Subject(InputScale.of(setup, self._known.examples))
        modality = self._subject.scale.modality
        if self.attacker == "paper" and not isinstance(modality, Image):
            raise fl.NotApplicableError(f"{self.key}: attacker=paper needs images, and the inputs are {modality.noun}")
        self._values = math.prod(modality.shape)
        self._check_size(setup.cohorts.size)
        self._resident: dict[int, Attacker] = {}

    def _is_due(self, server: fl.Server) -> bool:
        if self.rounds is None:
            return bool(self._due_in(server))
        return server.round in self.rounds and bool(server.real_clients)

    def _check_size(self, clients: int) -> None:
        if clients * self.bins * self._values > MOST_VALUES:
            raise fl.UserError(
                f"{self.key}: {clients} clients x {self.bins} bins x {self._values} pixel values is above the limit"
                f" of {MOST_VALUES:,}; lower bins, federation.clients_per_round or data.image_size"
            )

    def _builder(self, server: fl.Server, batchings: Sequence[Batching]) -> ImprintBuilder:
        self._check_size(len(server.real_clients))
        largest = max((batchings[client] for client in server.real_clients), key=lambda work: work.records)
        return ImprintBuilder(self._known, server, server.weights, self._subject.scale, self.bins, largest)

    def on_probe(self, probe: fl.Probe) -> list[Candidates | None]:
        if self.persistent or not self._is_due(probe.server):
            return []
        builder, weights = self._builder(probe.server, probe.batchings), probe.server.weights
        found: list[Candidates | None] = []
        if self.attacker == "strongest" and not builder.passes_gradient():
            # The server chooses the weights too, so it sends others in place of the zeros.
            weights = weights + (weights == 0) * probe.server.streams.shared("filler").normal_like(weights).abs() / 10
            builder = replace(builder, weights=weights)
        attackers = builder.strongest() if self.attacker == "strongest" else [builder.paper()]
        for attacker in tracked(attackers, "Imprint settings"):
            try:
                total = probe.replay(attacker.name, partial(_plant, attacker, weights))
            except fl.DivergedError as error:
                log.warning("%s: the %s setting broke its own replay (%s).", self.key, attacker.name, error)
                found.append(None)
                continue
            found += self._read(attacker, total, probe.server, probe.batchings)
        return found

    def _resident_attacker(self, server: fl.Server) -> Attacker:
        """The persistent module of this round. It follows from the server's view alone, and is only cached here."""
        if server.round not in self._resident:
            builder = self._builder(server, self._known.batchings)
            self._resident = {server.round: builder.paper() if self.attacker == "paper" else builder.additive()}
        return self._resident[server.round]

    def on_broadcast(self, delivery: fl.Delivery) -> None:
        if self.persistent and delivery.server.real_clients:
            _plant(self._resident_attacker(delivery.server), delivery.weights, delivery)

    def on_sum(self, total: fl.MeanUpdate, server: fl.Server) -> list[Candidates]:
        if not self.persistent or not self._is_due(server):
            return []
        return self._read(self._resident_attacker(server), total, server, self._known.batchings)

    def _read(
        self, attacker: Attacker, total: fl.MeanUpdate, server: fl.Server, batchings: Sequence[Batching]
    ) -> list[Candidates]:
        found, replay = [], None if self.persistent else attacker.name
        candidates = partial(Candidates, attacker.name, self._subject, replay=replay)
        for slot, client in enumerate(server.real_clients):
            if self.client not in (None, client) or (self.rounds is None and client in self._attacked):
                continue
            work, block = batchings[client], block_of(total.injected, slot, self._values)
            most = examples_in(work)
            noise = server.streams.shared(f"floor {attacker.name}", client).normal_like(block.cpu())
            from_noise, _ = recover(noise, attacker.bins, most, server.share(client))
            images, clear = recover(block, attacker.bins, most, server.share(client))
            found.append(candidates([client], images, clear, from_noise=from_noise))
        return found


def _plant(attacker: Attacker, weights: Tensor, delivery: fl.Delivery) -> None:
    targets, delivery.weights = delivery.server.real_clients, weights
    slot = targets.index(delivery.client) if delivery.client in targets else 0
    delivery.injected_module = attacker.front(slot, len(targets))
