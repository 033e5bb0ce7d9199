"""The base class of every defence, attack and algorithm."""

import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from fl_lightning.engine.api.contract import Contract
from fl_lightning.engine.api.messages import MeanUpdate, Message
from fl_lightning.engine.api.reporting import Finding
from fl_lightning.engine.api.results import Adversary, AttackResult, result_from_metrics
from fl_lightning.engine.api.scoring import Scoring
from fl_lightning.engine.api.setup import Setup
from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.api.views import Commit, Delivery, Probe, Server, Tap, Turn
from fl_lightning.engine.lightning_classes import EitherCallback
from fl_lightning.errors import UserError, unknown
from fl_lightning.privacy.budget import Budget
from fl_lightning.settings import Settings

ADVERSARY_BY_HOOK = {
    "on_probe": Adversary.MALICIOUS_SERVER,
    "on_broadcast": Adversary.MALICIOUS_SERVER,
    "on_receive": Adversary.CURIOUS_SERVER,
    "on_sum": Adversary.CURIOUS_SERVER,
    "on_wire": Adversary.EAVESDROPPER,
    "on_local_end": Adversary.CURIOUS_SERVER,
}
"""Who an attack that does not say so is taken for: the first of these whose hook it has."""


class FederatedCallback(Settings, EitherCallback):
    """A defence, an attack or an algorithm, for `Federation` or a stock `Trainer`.

    Subclasses are `@dataclass(kw_only=True, eq=False)`, declare a `contract`, and override the hooks that they
    need. Lightning's own training hooks run during each client's local training, where `turn_of(trainer)` gives the
    client's turn.

    Only `on_federation_start`, `load_state_dict` and `on_commit` may change the callback. The other hooks run in
    whichever process trains a client, and again in replays. They write the message, the client's record or its state,
    or return what they saw; `on_commit` and `on_score` get all of that, gathered in client order. `on_score` may also
    keep tallies, as long as training does not depend on them. An attack raises `NothingToAttackError` in
    `on_federation_start` where the data has no secret of its kind.

    Example:
        @dataclass(kw_only=True, eq=False)
        class Clamp(FederatedCallback):
            contract = Contract(Stage.CLIP, needs={Capability.REAL_VALUES})
            limit: float = setting(0.01, "The largest value that is sent", above=0)

            def on_upload(self, message: Message, turn: Turn) -> None:
                message.values = message.values.clamp(-self.limit, self.limit)

        Federation(rounds=1, callbacks=[Clamp()]).fit(module, datamodule)
    """

    key: str
    """Names the callback's metrics and state. The default is the class's name in snake case."""
    _budget: Budget

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # Here, because a subclass need not call any initializer of ours.
        callback = super().__new__(cls)
        callback._budget = Budget()
        return callback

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
        """The callback's kind, its place in the round, and its effect on the others."""
        return Contract()

    @property
    def state_key(self) -> str:
        return f"fl_lightning.{self.key}"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            # Found by its public name: the bridge is built on this class, and only a stock Trainer needs it.
            pkgutil.resolve_name("fl_lightning:TrainerBridge").attach(trainer)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # A Trainer would load the state before `on_federation_start` has made room for it. The bridge does so after.
        checkpoint["callbacks"].pop(self.state_key, None)

    def budget_state(self) -> dict[str, Any]:
        """What this callback has spent of its privacy budget, as plain values that JSON holds. Empty if nothing.

        A further fit with the same callback goes on from it by itself. Store it to do so after a restart.
        """
        return self._budget.state()

    def load_budget_state(self, state: Mapping[str, Any]) -> None:
        """Makes the next fit go on from a stored budget. What the callback has spent is never lowered.

        Args:
            state: What `budget_state` gave.
        """
        self._budget.load(state)

    def on_federation_start(self, setup: Setup) -> None:
        """Checks the set-up, raising `UserError`, and resets the callback's state.

        Args:
            setup: The protocol, the architecture, the public data and the ledger.
        """

    def on_resume(self, setup: Setup) -> None:
        """Follows `on_federation_start` and `load_state_dict` when a run goes on from a checkpoint.

        Args:
            setup: As in `on_federation_start`.
        """

    def skips(self, hook: str) -> bool:
        """Whether an attack has no use for `on_wire`, `on_sum` or `on_release` in this run. Each call copies the model.

        Args:
            hook: Its name.
        """
        return False

    def announce(self) -> Mapping[str, float]:
        """Server: numbers that go to every client beside the model. `range` is the largest value a message holds."""
        return {}

    def broadcast_extras(self) -> Mapping[str, Tensor]:
        """Server: named tensors that go to every client beside the model, and arrive in `turn.delivery.extras`."""
        return {}

    def extra_shapes(self) -> Mapping[str, Sequence[int]]:
        """The name and shape of each tensor that clients upload beside their update, by setting `turn.extras`.

        They travel inside the message, so they are clipped, noised, masked, tapped and counted with it. Their mean
        arrives in `MeanUpdate.extras`.
        """
        return {}

    def on_sample(self, cohort: Sequence[int], streams: Streams) -> Mapping[int, Callable[[], Tensor]]:
        """Synthetic clients that join the round, with ids past the real ones. Each uploads the increment it returns.

        Args:
            cohort: The real clients of this round.
            streams: The round's random streams.
        """
        return {}

    def on_broadcast(self, delivery: Delivery) -> None:
        """Server: may replace one client's weights or extras, or inject a module in front of its model.

        Args:
            delivery: What this client is about to be sent.
        """

    def on_local_end(self, turn: Turn) -> None:
        """Client: training is over. The place to set `turn.extras`, or keep ground truth in `turn.record(self)`.

        Args:
            turn: The client's part in this round.
        """

    def on_upload(self, message: Message, turn: Turn) -> None:
        """Client: changes the message, at the declared stage.

        Args:
            message: The upload as the earlier stages left it.
            turn: The client's part in this round.
        """

    def on_wire(self, message: Message, tap: Tap) -> Any:
        """Outsider: sees a message as it travels. What it returns goes to `notes.tapped`.

        Args:
            message: A copy of the message.
            tap: What else an outsider has.
        """

    def on_overheard(self, message: Message, informed: bool) -> None:
        """Undoes `on_upload` as far as an outsider can.

        Args:
            message: The outsider's copy, to change in place.
            informed: Whether it knows what the downlink announced, or only the public settings.
        """

    def on_mix(self, messages: list[Message], server: Server) -> None:
        """Shuffler: changes the cohort's messages. The contract must need WHOLE_COHORT.

        Args:
            messages: One for each client, in the cohort's order.
            server: The server's view of the round.
        """

    def on_decode(self, message: Message, server: Server) -> None:
        """Server: undoes `on_upload`.

        Args:
            message: One client's message or, where those are hidden, their weighted mean.
            server: The server's view of the round.
        """

    def on_receive(self, update: Message, server: Server) -> Any:
        """Server: sees one update, unless those are hidden. What it returns goes to `notes.received`.

        Args:
            update: The client's decoded increment. An attack gets a copy.
            server: The server's view of the round.
        """

    def on_aggregate(self, updates: Tensor, server: Server) -> Tensor:
        """Server: an aggregation rule. It returns the one increment that takes the place of the weighted mean.

        Args:
            updates: The decoded increments, one row for each client in `server.cohort`, in float64.
            server: The server's view of the round. `server.share(client)` is a client's weight.
        """
        raise NotImplementedError

    def on_sum(self, total: MeanUpdate, server: Server) -> Any:
        """Server: sees the mean increment, before its own noise. What it returns goes to `notes.summed`.

        Args:
            total: A copy of the mean.
            server: The server's view of the round.
        """

    def on_release(self, total: MeanUpdate, server: Server) -> Any:
        """Server: changes the mean increment before its optimizer takes it. What it returns goes to `notes.released`.

        A callback with a privacy statement goes first, so the others get the mean after the central noise.

        Args:
            total: The mean. An attack gets a copy.
            server: The server's view of the round.
        """

    def on_probe(self, probe: Probe) -> Any:
        """Server: may replay the round with other models, in every process. What it returns goes to `notes.probed`.

        Args:
            probe: The server's view, and the means to replay.
        """

    def on_commit(self, commit: Commit) -> None:
        """Advances the callback's state, spends privacy budget and logs. Runs in every process.

        Args:
            commit: The callback's notes of the round, the ledger and the log.
        """

    def on_score(self, scoring: Scoring) -> None:
        """Compares an adversary's result with the ground truth. Runs in the first process, and may keep tallies.

        Args:
            scoring: The callback's notes, the clients' data and the log.
        """

    def findings(self, metrics: Mapping[str, Any]) -> Iterable[Finding]:
        """Plain words for the closing table. An attack's verdicts are put there from `attack_results`.

        Args:
            metrics: The last value of each of this callback's metrics, without its key.
        """
        return ()

    @classmethod
    def audit_settings(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """The arguments that a shipped attack runs with in an audit, where they may have to be quicker.

        Args:
            given: The config's own section for this attack; empty if it has none.
        """
        return given

    def attack_results(self, metrics: Mapping[str, Any]) -> Iterable[AttackResult]:
        """An attack's verdicts, for the terminal, the reports and the audit. By default one, from the metric `leaks`.

        Give the same names in every run: with no metrics, and before training, their verdict is `FAILED`.

        Args:
            metrics: The last value of each of this callback's metrics, without its key. `worst/leaks` says whether
                `leaks` was 1 in any round.
        """
        if self.contract.attack:
            adversaries = (adversary for hook, adversary in ADVERSARY_BY_HOOK.items() if overrides(self, hook))
            yield result_from_metrics(self.key, next(adversaries, Adversary.MODEL_USER), metrics)


def overrides(callback: FederatedCallback, hook: str) -> bool:
    return getattr(type(callback), hook) is not getattr(FederatedCallback, hook)
