"""What follows a round's release: attacks on replays, the callbacks' commit, and scoring."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from fl_lightning.engine.api.callback import FederatedCallback
from fl_lightning.engine.api.messages import MeanUpdate
from fl_lightning.engine.api.reporting import Metrics, RoundReport, plain_value
from fl_lightning.engine.api.round_result import RoundResult
from fl_lightning.engine.api.scoring import Scoring
from fl_lightning.engine.api.setup import Setup
from fl_lightning.engine.api.views import Commit, Delivery, Probe
from fl_lightning.engine.data.federated import FederatedData
from fl_lightning.engine.evaluation import Evaluator
from fl_lightning.engine.round.composition import Composition
from fl_lightning.engine.round.control import ControlRun
from fl_lightning.engine.round.runner import RoundRunner
from fl_lightning.engine.server.round import Alter


@dataclass(frozen=True, kw_only=True)
class GroundTruth:
    """What attacks are scored against in one round."""

    data: FederatedData
    evaluator: Evaluator
    evaluating: bool
    last: bool
    control: ControlRun | None = None


def probe(runner: RoundRunner, result: RoundResult) -> None:
    def replay(key: str, name: str, alter: Alter, scored: Collection[int] | None = None) -> MeanUpdate:
        replayed = runner.replay(result.server, f"{key}/{name}", alter)
        for client, receipt in replayed.receipts.items():
            receipt.capture = receipt.capture if scored is None or client in scored else None
        result.replays[f"{key}/{name}"] = replayed.receipts
        return replayed.mean

    for callback in runner.callbacks.having("on_probe"):
        view = Probe(server=result.server, batchings=runner.setup.batchings, replay=partial(replay, callback.key))
        result.notes[callback.key].probed = callback.on_probe(view)


def commit(setup: Setup, callbacks: Iterable[FederatedCallback], result: RoundResult) -> RoundReport:
    """Advances the callbacks' state, and starts the round's report."""
    server = result.server
    metrics: Metrics = {"round": server.round, "cohort/size": len(server.cohort)}
    if setup.cohorts.dropout:
        metrics["cohort/dropped"] = len(server.dropped)
    if result.saw_only_noise is not None:
        metrics["cohort/only_noise"] = int(result.saw_only_noise)

    def log(key: str, name: str, value: float | str | None) -> None:
        metrics[f"{key}/{name}"] = plain_value(f"{key}/{name}", value)

    view = partial(Commit, round=server.round, cohort=server.cohort, ledger=setup.ledger, flags=result.flags)
    for callback in callbacks:
        callback.on_commit(view(notes=result.notes[callback.key], log=partial(log, callback.key)))
    return RoundReport(round=server.round, metrics=metrics)


def score(
    callbacks: Composition, result: RoundResult, report: RoundReport, weights: Tensor, truth: GroundTruth
) -> None:
    for callback in callbacks.having("on_score"):
        result.server.streams.seed_globals(f"score {callback.key}", device=weights.device)
        callback.on_score(
            Scoring(
                round=report.round, weights=weights, **vars(truth), _key=callback.key, _result=result, _report=report
            )
        )


def receipt_metrics(result: RoundResult, earlier: Metrics) -> Metrics:
    """What the sites' receipts say. `earlier` holds the last round's metrics."""
    return _traffic(result, earlier) | _training_metrics(result)


def _traffic(result: RoundResult, earlier: Mapping[str, Any]) -> Metrics:
    server, receipts = result.server, result.receipts.values()
    unanswered = Delivery(client=0, server=server, weights=server.weights, extras=dict(server.extras))
    sent = {
        "comm/uplink_bytes": sum(receipt.uplink_bytes for receipt in receipts),
        "comm/downlink_bytes": sum(receipt.downlink_bytes for receipt in receipts)
        + len(server.dropped) * unanswered.nbytes,
    }
    return {name: earlier.get(name, 0) + count for name, count in sent.items()}


def _training_metrics(result: RoundResult) -> Metrics:
    """What the modules logged, averaged over the cohort."""
    by_name: dict[str, list[tuple[float, int]]] = {}
    for client, receipt in result.receipts.items():
        for name, value in receipt.logged.items():
            by_name.setdefault(name, []).append((value, result.server.counts[client]))
    return {
        f"train/{name.removeprefix('train/')}": sum(value * count for value, count in pairs)
        / sum(count for _, count in pairs)
        for name, pairs in by_name.items()
    }
