"""What every callback may know before training: the protocol, the architecture and the public data."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fl_lightning.engine.api.callback import FederatedCallback
from fl_lightning.engine.api.contract import Capability
from fl_lightning.engine.api.layout import FlatModel, Layout
from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.data.samples import MIN_PUBLIC, Samples
from fl_lightning.engine.data.sampling import Batching, Cohorts
from fl_lightning.engine.evaluation import Evaluator
from fl_lightning.engine.round.composition import Composition
from fl_lightning.errors import UserError
from fl_lightning.privacy.ledger import Ledger


@dataclass(frozen=True, kw_only=True)
class Setup:
    rounds: int | None
    """None where a stock Trainer has no planned end."""
    protocol: str
    precision: str
    cohorts: Cohorts
    batchings: Sequence[Batching]
    """Each client's size and local work, which are taken as public."""
    initial: Tensor
    streams: Streams
    ledger: Ledger
    _model: FlatModel
    _evaluator: Evaluator
    _composition: Composition
    _public: Callable[[], Samples | None]

    @property
    def layout(self) -> Layout:
        return self._model.layout

    @property
    def device(self) -> torch.device:
        return self._model.device

    @property
    def architecture(self) -> LightningModule:
        """The module, to inspect its layers. For one that holds given weights, use `build`."""
        return self._evaluator.module

    def build(self, weights: Tensor) -> LightningModule:
        """A private copy of the module that holds these weights."""
        clone = copy.deepcopy(self._evaluator.module)
        FlatModel(clone, with_buffers=bool(self.layout.buffers)).load(weights)
        return clone

    def removers(self, capability: Capability, besides: FederatedCallback | None = None) -> list[str]:
        """The keys of the callbacks that take this capability away."""
        return [key for key in self._composition.removers(capability) if besides is None or key != besides.key]

    def public(self, needed_by: str) -> Samples:
        """The attackers' side knowledge."""
        samples = self._public()
        if samples is None:
            raise UserError(
                f"{needed_by} needs a public split of at least {MIN_PUBLIC} examples, and the validation and test"
                f" data are too small to give one: add held-out data ({MIN_PUBLIC + 50} examples are enough)"
            )
        return samples

    def loss(self, weights: Tensor, samples: Samples) -> float:
        return self._evaluator.loss(weights, samples)

    def check_client(self, client: int, needed_by: str) -> None:
        if client >= self.cohorts.clients:
            raise UserError(
                f"{needed_by}: the victim, client {client}, does not exist; clients are 0 to {self.cohorts.clients - 1}"
            )

    def check_rounds(self, rounds: Sequence[int], needed_by: str) -> None:
        if self.rounds is not None and max(rounds, default=0) > self.rounds:
            raise UserError(f"{needed_by}: attack round {max(rounds)} is past the last round, {self.rounds}")
