"""DP-SGD at the client (Abadi et al. 2016), and the batch clipping of Noor's thesis."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from lightning.pytorch import LightningModule
from torch.optim import Optimizer, SparseAdam
from torch.utils.data import DataLoader

from fl_lightning import Capability, Claim, Commit, Contract, SettingError, Setup, Stage, Turn, setting, turn_of
from fl_lightning.callbacks.defenses.dp_sgd import refusals, shared_step
from fl_lightning.callbacks.defenses.dp_sgd.gradient_window import GradientWindow
from fl_lightning.callbacks.defenses.dp_sgd.spending import Spending
from fl_lightning.callbacks.defenses.dp_sgd.step import PrivateStep
from fl_lightning.callbacks.defenses.gaussian import GaussianDefense
from fl_lightning.callbacks.defenses.guarantees import warn_of_large_delta
from fl_lightning.callbacks.defenses.shared_noise import SharedNoise
from fl_lightning.privacy import PlannedGuarantee
from fl_lightning.toolkit.data import Batching, Cohorts, PoissonLoader
from fl_lightning.toolkit.gradients import RouteChooser
from fl_lightning.toolkit.modules import StandInTrainer, ignores_batch

log = logging.getLogger(__name__)


def thesis_score(sigma: float, records: int, batch_size: int, rounds: int, delta: float) -> float:
    """Noor's eq. 5.1, with q and T from the pooled data. It lacks the 1/sigma^2 term, and is no epsilon."""
    steps = max(records // batch_size, 1) * rounds
    return batch_size / records * math.sqrt(2 * steps * math.log(1 / delta)) / sigma


@dataclass(kw_only=True, eq=False)
class DPSGD(GaussianDefense):
    """Clips and noises every gradient step, so that no single training record can be told from what a client sends.

    Runs during local training. Its epsilon is for one record, or one patient, against the server and everyone else. It
    does not hide what a client's records have in common, such as a site's scanner or its mix of diagnoses. With
    `noise_at="shared"` each client adds only a share of the noise under `SecureAggregation`, and takes one SGD step a
    round. That costs what central training would, and holds against a server that follows the protocol.

    `Federation` draws Poisson batches for it. Under a stock Trainer, wrap the loader in `DPSGD.poisson`; an ordinary
    loader trains too, and gets the larger epsilon that holds without sampling.

    Example:
        dp = DPSGD(target_epsilon=8, clip=1.0)
        Trainer(max_epochs=2, callbacks=[dp]).fit(module, DPSGD.poisson(train_loader))
        print(dp.statement.sentence)
    """

    key = "dp_sgd"

    clipping: Literal["sample", "batch"] = setting("sample", "Clip each example's gradient, or the batch's mean")
    unit: Literal["record", "patient"] = setting("record", "Protect each record, or all of a patient's together")
    noise_at: Literal["client", "shared"] = setting(
        "client", "Each client adds all the noise, or a share under secure aggregation with one step a round"
    )
    check_gradients: bool = setting(True, "Refuse a loss that is not made of one term a record")
    search_unit: Literal["record", "patient"] | None = setting(None, "Who paid search_mu; null: the unit")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.unit == "patient" and self.clipping == "batch":
            raise SettingError("unit=patient clips each patient's gradient, so it needs clipping=sample")
        if self.noise_at == "shared" and self.clipping == "batch":
            raise SettingError("noise_at=shared needs clipping=sample")
        if self.search_mu and (self.search_unit not in (None, self.unit) or self.clipping == "batch"):
            raise SettingError(
                f"search_mu is what the search cost by adding or removing a {self.search_unit or self.unit}, so it"
                " holds for no other unit, nor for clipping=batch; run recommend again for the guarantee that you want"
            )

    @staticmethod
    def poisson(loader: DataLoader) -> PoissonLoader:
        """The loader's data in Poisson batches, whose mean size is its batch size."""
        return PoissonLoader(loader)

    @property
    def contract(self) -> Contract:
        batches = {Capability.POISSON_BATCHES} if self.clipping == "sample" else set()
        batches |= {Capability.WHOLE_PATIENTS} if self.unit == "patient" else set()
        batches |= {Capability.DISTINCT_RECORDS} if self.target_epsilon is not None else set()
        return Contract(
            Stage.LOCAL_TRAINING,
            needs={Capability.GRADIENTS, Capability.NO_BUFFERS, *batches},
            removes={Capability.GRADIENTS},
            keeps={Capability.ISOLATED_UPDATES},
            public_records=True,
        )

    def planned_guarantee(self, cohorts: Cohorts, batching: Batching, rounds: int) -> PlannedGuarantee | None:
        if self.noise_multiplier == 0:
            return None
        epsilon = self._planned_epsilon(batching.rate, max(int(batching.steps * rounds * cohorts.rate), 1))
        return PlannedGuarantee(
            unit=self.unit,
            epsilon=epsilon,
            delta=self.delta,
            replaces=self.clipping == "batch",
            search_mu=self.search_mu,
        )

    def on_federation_start(self, setup: Setup) -> None:
        refusals.check_module(setup, self.key)
        self._shared, factors = None, None
        if self.noise_at == "shared":
            self._shared = SharedNoise(self, setup, self.honest_clients, Capability.PLAIN_INCREMENTS)
            shared_step.check_one_step(setup, self.key)
            factors = shared_step.noise_factors(setup.batchings)
        spending = self._spending = Spending(
            setup, unit=self.unit, clips_batches=self.clipping == "batch", noise_factors=factors
        )
        self._routes = RouteChooser(self.key, checks_loss=self.check_gradients) if self.clipping == "sample" else None
        self._warned_of_loss = False
        self._stored_holdings: str | None = None
        if self.unit == "record" and spending.has_repeats:
            log.warning(
                "%s: up to %d training records are identical. They count as one person, who needs about that many"
                " times the noise. If they are different people, give each its patient's id.",
                self.key,
                spending.protected.most_examples,
            )
        warn_of_large_delta(self.delta, spending.protected.units, self.unit, self.key)
        poisson = setup.batchings[0].poisson
        claim = Claim(
            mechanism="DP-SGD" if self.clipping == "sample" else "batch-clipped DP-SGD",
            unit=self.unit,
            neighbouring="add or remove" if poisson else "zero out" if self.clipping == "sample" else "replace",
            against="server",
            delta=self.delta,
            units=spending.protected.units,
        )
        obstacle = refusals.obstacle(setup)
        if self._shared:
            claim = replace(self._shared.weaken(claim), mechanism="DP-SGD with shared noise")
            obstacle = obstacle or self._shared.obstacle
        patient_records = None if spending.patients is None else spending.patients.most_examples
        self._open(setup, claim, obstacle, spending.plans, patient_records)
        setup.ledger.cover_local_state(self.key)

    def on_resume(self, setup: Setup) -> None:
        super().on_resume(setup)
        if self._stored_holdings != self._spending.digest:
            setup.ledger.pool()

    def announce(self) -> Mapping[str, float]:
        return {"gradient_clip": self.clip, "gradient_noise": self.sigma * self.clip}

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        refusals.check_optimizer(trainer, pl_module, self.key)

    @ignores_batch
    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Sums the clipped gradients. The module's own pass follows, for what it logs."""
        if self._step(trainer, pl_module).accumulate(batch_idx) and not self._warned_of_loss:
            self._warned_of_loss = True
            log.warning(
                "%s: some records add nothing, because on their own they give an error or a gradient that is not"
                " finite. Check the learning rate, and that the loss works on a batch of one.",
                self.key,
            )

    def on_after_backward(self, trainer: Any, pl_module: LightningModule) -> None:
        """Puts the noisy gradient in the raw one's place, before any other hook sees it."""
        step = self._step(trainer, pl_module)
        if step.window.is_open:
            return
        ends_step = isinstance(trainer, StandInTrainer) or not trainer.fit_loop._should_accumulate()
        step.discard_raw_gradient(noisy_one_follows=ends_step)
        if ends_step:
            number = self._count_step(step.turn)
            gradient = step.clipped_sum()
            gradient = step.add_noise(gradient, number)
            step.average_into_grads(gradient)
            if self._shared:
                self._hold_to_one_share(step, self._shared)

    def on_before_optimizer_step(self, trainer: Any, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """A step that returned no loss had no backward pass, and is noised and counted all the same."""
        self.on_after_backward(trainer, pl_module)
        if isinstance(optimizer, SparseAdam):
            for parameter in (p for p in pl_module.parameters() if p.grad is not None):
                parameter.grad = parameter.grad.to_sparse(1)  # type: ignore[union-attr]

    @ignores_batch
    def on_train_batch_end(self, trainer: Any, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if (step := turn_of(trainer).scratch.get(self.key)) is not None:
            step.end_batch()
        refusals.check_schedulers(trainer, self.key)

    def _step(self, trainer: Any, pl_module: LightningModule) -> PrivateStep:
        turn = turn_of(trainer)
        if self.key not in turn.scratch:
            assert turn.guard is not None
            turn.guard.watches_steps = True
            window = GradientWindow(pl_module, turn.guard, self.key)
            others = [other for other in trainer.callbacks if other is not self]
            turn.cleanup.enter_context(window.watching(trainer, others))
            turn.scratch[self.key] = PrivateStep(
                trainer=trainer,
                module=pl_module,
                turn=turn,
                window=window,
                routes=self._routes,
                clip=self.clip,
                deviation=self._deviation(turn),
            )
        return turn.scratch[self.key]

    def _deviation(self, turn: Turn) -> float:
        """What the server announced. The guarantee is against that server, so it may ask for more noise, never less."""
        deviation = max(self.sigma * self.clip, turn.delivery.server.announced.get("gradient_noise", 0.0))
        factors = self._spending.noise_factors
        return deviation * (self._shared.share * factors[turn.client] if self._shared and factors else 1.0)

    def _count_step(self, turn: Turn) -> int:
        """The ledger is charged for the steps that were really taken."""
        record = turn.record(self)
        record.update(steps=record.get("steps", 0) + 1, passes=turn.passes)
        return record["steps"]

    def _hold_to_one_share(self, step: PrivateStep, shared: SharedNoise) -> None:
        """A share of the noise protects nobody in a round that is called off, or after a step that is not linear."""
        if not shared.goes_ahead(step.turn.cohort):
            step.module.zero_grad(set_to_none=False)
        step.linear = shared_step.LinearStep(step.trainer, step.module, self.key)
        step.turn.record(self)["rates"] = step.linear.rates

    def on_commit(self, commit: Commit) -> None:
        goes_ahead = self._shared is None or self._shared.goes_ahead(commit.cohort)
        if goes_ahead:
            self._spending.record(commit, self.key, self.sigma)
        if self._shared:
            commit.log("called_off", int(not goes_ahead))
            # A site sees only its own share.
            if (
                goes_ahead
                and commit.site is None
                and (reason := shared_step.missing_shares(commit.notes.records.values(), self._shared.honest))
            ):
                commit.ledger.void(self.key, reason)
        self._log(commit)
        if self.clipping == "batch" and self.sigma:
            batchings = self._spending.batchings
            records = sum(batching.records for batching in batchings)
            score = thesis_score(self.sigma, records, batchings[0].batch_size, commit.round, self.delta)
            commit.log("paper_score", score)

    def state_dict(self) -> dict[str, Any]:
        if not hasattr(self, "_spending"):
            return super().state_dict()
        # A single client's parties cannot change places, and a Trainer's checkpoint is handed on.
        holdings = self._spending.digest if len(self._spending.batchings) > 1 else None
        return super().state_dict() | {"holdings": holdings}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._stored_holdings = state_dict.get("holdings")
