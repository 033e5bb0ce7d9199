"""The base class of every defence and attack."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer

from fl_lightning.engine.api.contract import Contract
from fl_lightning.errors import UserError, unknown
from fl_lightning.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from fl_lightning.engine.api.messages import Message, Sum
    from fl_lightning.engine.api.reporting import Finding
    from fl_lightning.engine.api.scoring import Scoring
    from fl_lightning.engine.api.setup import Setup
    from fl_lightning.engine.api.streams import Streams
    from fl_lightning.engine.api.views import Commit, Delivery, Probe, Server, Tap, Turn


class FederatedCallback(Settings, Callback):
    """A defence or an attack, for `Federation` or a stock `Trainer`.

    Subclasses are `@dataclass(kw_only=True, eq=False)`, declare a `contract`, and override the hooks that they
    need. Lightning's own training hooks run during each client's local training.

    Only `on_federation_start`, `load_state_dict` and `on_commit` may change the callback. The other hooks run in
    whichever process trains a client, and again in replays. They write the message or the client's record, or
    return what they saw; `on_commit` and `on_score` get all of that, gathered in client order.
    """

    key: str
    """Names the callback's metrics and state. The default is the class's name in snake case."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "key" not in vars(cls):
            cls.key = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        hooks = [name for name in dir(FederatedCallback) if name.startswith("on_")]
        for name in dir(cls):
            # A misspelt hook would be skipped in silence, and a defence would then defend nothing.
            if name.startswith("on_") and name not in hooks and callable(getattr(cls, name)):
                raise UserError(f"{cls.__name__}: {unknown('hook', name, hooks)}")
        if cls.setup is not FederatedCallback.setup:
            raise UserError(f"{cls.__name__} overrides setup, which joins it to a Trainer; use on_federation_start")

    @property
    def contract(self) -> Contract:
        return Contract()

    @property
    def state_key(self) -> str:
        return f"fl_lightning.{self.key}"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        from fl_lightning.engine.bridge.trainer_bridge import TrainerBridge

        if stage == "fit":
            TrainerBridge.attach(trainer)

    def on_federation_start(self, setup: Setup) -> None:
        """Checks the set-up, raising `UserError`, and resets the callback's state."""

    def on_resume(self, setup: Setup) -> None:
        """Follows `on_federation_start` and `load_state_dict` when a run goes on from a checkpoint."""

    def announce(self) -> Mapping[str, float]:
        """Server: numbers that go to every client beside the model. `range` is the largest value a message holds."""
        return {}

    def on_sample(self, cohort: Sequence[int], streams: Streams) -> Mapping[int, Callable[[], Tensor]]:
        """Made-up clients that join the round, with ids past the real ones. Each uploads the increment it returns."""
        return {}

    def on_broadcast(self, delivery: Delivery) -> None:
        """Server: may replace one client's weights, or put a module in front of its model."""

    def on_local_end(self, turn: Turn) -> None:
        """Client: training is over. The place to keep ground truth for the scorer in `turn.record(self)`."""

    def on_upload(self, message: Message, turn: Turn) -> None:
        """Client: changes the message, at the declared stage."""

    def on_wire(self, message: Message, tap: Tap) -> Any:
        """Outsider: sees a copy of the message as it travels."""

    def on_overheard(self, message: Message, informed: bool) -> None:
        """Undoes `on_upload` as far as an outsider can: from public settings, or also the downlink if `informed`."""

    def on_mix(self, messages: list[Message], server: Server) -> None:
        """Shuffler: changes the cohort's messages. The contract must need WHOLE_COHORT."""

    def on_decode(self, message: Message, server: Server) -> None:
        """Server: undoes `on_upload`, on one message or, where those are hidden, on their weighted mean."""

    def on_receive(self, update: Message, server: Server) -> Any:
        """Server: sees one client's decoded increment. Not called where individual updates are hidden."""

    def on_sum(self, total: Sum, server: Server) -> Any:
        """Server: sees a copy of the mean increment, before its own noise."""

    def on_release(self, total: Sum, server: Server) -> Any:
        """Server: changes the mean increment before the server's optimizer takes it."""

    def on_probe(self, probe: Probe) -> Any:
        """Server: may replay the round with other models. Runs in every process, before the commit."""

    def on_commit(self, commit: Commit) -> None:
        """Advances the callback's state, spends privacy budget and logs. Runs in every process."""

    def on_score(self, scoring: Scoring) -> None:
        """Compares an adversary's result with the ground truth. Runs in the first process, and may keep tallies."""

    def findings(self, metrics: Mapping[str, Any]) -> Iterable[Finding]:
        """Plain words for the closing table, from the last value of each of this callback's metrics."""
        return ()


def overrides(callback: FederatedCallback, hook: str) -> bool:
    return getattr(type(callback), hook) is not getattr(FederatedCallback, hook)
