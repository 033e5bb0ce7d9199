"""What follows a round's release: attacks on replays, the callbacks' commit, and scoring."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from fl_lightning.engine.api.messages import Sum
from fl_lightning.engine.api.reporting import Finding, Metrics, RoundReport
from fl_lightning.engine.api.scoring import Scoring
from fl_lightning.engine.api.views import Commit, Probe
from fl_lightning.engine.data.samples import FederatedData
from fl_lightning.engine.evaluation import Evaluator
from fl_lightning.engine.round.composition import Composition
from fl_lightning.engine.round.runner import Alter, RoundResult, RoundRunner


def probe(runner: RoundRunner, result: RoundResult) -> None:
    def replay(key: str, name: str, alter: Alter) -> Sum:
        replayed = runner.replay(result.server, f"{key}/{name}", alter)
        result.replays[f"{key}/{name}"] = replayed.receipts
        return replayed.total

    for callback in runner.callbacks.having("on_probe"):
        view = Probe(server=result.server, batchings=runner.setup.batchings, replay=partial(replay, callback.key))
        result.notes[callback.key].probed = callback.on_probe(view)


def commit(runner: RoundRunner, result: RoundResult, earlier: Mapping[str, Any]) -> RoundReport:
    """Advances the callbacks, and starts the round's report. `earlier` holds the last round's byte totals."""
    server, receipts = result.server, result.receipts
    metrics: Metrics = {"round": server.round, "cohort/size": len(server.cohort)}
    for name in ("uplink_bytes", "downlink_bytes"):
        sent = sum(getattr(receipt, name) for receipt in receipts.values())
        metrics[f"comm/{name}"] = earlier.get(f"comm/{name}", 0) + sent
    for name in dict.fromkeys(name for receipt in receipts.values() for name in receipt.logged):
        pairs = [(each.logged[name], server.counts[client]) for client, each in receipts.items() if name in each.logged]
        mean = sum(value * count for value, count in pairs) / sum(count for _, count in pairs)
        metrics[f"train/{name.removeprefix('train/')}"] = mean

    def log(key: str, name: str, value: float | str | None) -> None:
        metrics[f"{key}/{name}"] = value

    ledger = runner.setup.ledger
    for callback in runner.callbacks.having("on_commit"):
        notes, own_log = result.notes[callback.key], partial(log, callback.key)
        callback.on_commit(Commit(round=server.round, cohort=server.cohort, notes=notes, ledger=ledger, log=own_log))
    return RoundReport(round=server.round, metrics=metrics)


def score(
    callbacks: Composition,
    result: RoundResult,
    report: RoundReport,
    *,
    weights: Tensor,
    data: FederatedData,
    evaluator: Evaluator,
    evaluating: bool,
    last: bool,
) -> None:
    for callback in callbacks.having("on_score"):
        result.server.streams.seed_globals(f"score {callback.key}", device=weights.device)
        callback.on_score(
            Scoring(
                round=report.round,
                evaluating=evaluating,
                last=last,
                weights=weights,
                data=data,
                evaluator=evaluator,
                _key=callback.key,
                _result=result,
                _report=report,
            )
        )


def findings(callbacks: Composition, metrics: Metrics) -> Iterator[Finding]:
    for callback in callbacks:
        prefix = f"{callback.key}/"
        own = {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}
        yield from callback.findings(own)
