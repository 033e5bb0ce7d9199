"""What a run and an audit send to Weights & Biases, and what stays behind."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fl_lightning.app.config.schema import Config, values_of
from fl_lightning.app.reporters.wandb_process import WandbProcess, pays_off
from fl_lightning.app.reporters.wandb_run import WandbRun, is_switched_off
from fl_lightning.app.reports import evidence, examples, plots
from fl_lightning.app.run.assembly import build_data
from fl_lightning.app.run.folder import RunFolder
from fl_lightning.app.run.summary import summarize
from fl_lightning.engine.api.reporting import Disclosure, Outcome, Reporter, RoundReport
from fl_lightning.engine.data.copies import training_people_in
from fl_lightning.engine.data.federated import FederatedData

log = logging.getLogger(__name__)

STATED = ("callback", "mechanism", "unit", "neighbouring", "against", "epsilon", "delta", "proven", "seeded", "risk")
"""The parts of a privacy statement that count nobody. Its sentence may."""
METRICS_KEPT = (
    "W&B gets at most the config, epsilon and the scores on held-out data. Figures of your training data without noise"
    " (losses, counts, attacks' scores, plots) stay in %s; wandb.upload_private_metrics=true sends them too."
)


def disclosure_of(config: Config, *, private_data: bool, mechanisms: Sequence[str], protected: bool) -> Disclosure:
    """What the config lets go to W&B. `protected`: whether anything that it runs states an epsilon."""
    asked = config.wandb.upload_private_metrics
    return Disclosure(
        metrics=not private_data or (not protected if asked is None else asked),
        images=config.report.images is not False and (config.wandb.upload_private_images or not private_data),
        # A site's own model may hold state without noise.
        scores=not config.model.local,
        callbacks=tuple(config.callbacks),
        mechanisms=mechanisms,
    )


def _checked_against(data: FederatedData, disclosure: Disclosure) -> Disclosure:
    """Scores on training records are figures of the training data, whatever they are called."""
    if overlap := training_people_in([data.test, *data.client_tests.values(), *data.loaders.examples], data.clients):
        log.warning("The held-out data %s, so W&B gets no scores on it.", overlap)
    return replace(disclosure, scores=disclosure.scores and not overlap)


def _disclosed(summary: Mapping[str, Any], disclosure: Disclosure) -> dict[str, Any]:
    if disclosure.metrics:
        return dict(summary)
    return disclosure.of_metrics(summary) | {
        "finished": summary["finished"],
        "best_of_last_5": disclosure.of_metrics(summary["best_of_last_5"]),
        "privacy": [{name: statement[name] for name in STATED} for statement in summary["privacy"]],
    }


def log_audit(
    config: Config,
    root: Path,
    header: Sequence[str],
    table: Sequence[Sequence[Any]],
    lines: Sequence[str],
    summaries: Mapping[str, evidence.Summary] | None = None,
) -> None:
    """Sends the table and the verdict or, where those may not go, what may of `summaries`, which are by label."""
    if is_switched_off(config.wandb):
        return
    summaries = summaries or {}
    mechanisms = [statement["callback"] for summary in summaries.values() for statement in summary.get("privacy", ())]
    private_data = not examples.is_public(values_of(config.data))
    disclosure = disclosure_of(config, private_data=private_data, mechanisms=mechanisms, protected=True)
    if not disclosure.metrics:
        log.info(METRICS_KEPT, root)
        disclosure = _checked_against(build_data(config), disclosure)
        scores = {label: disclosure.of_metrics(evidence.numbers(summary)) for label, summary in summaries.items()}
        names = list(dict.fromkeys(name for own in scores.values() for name in own))
        header, table, lines = ["Set-up", *names], [[label, *map(own.get, names)] for label, own in scores.items()], []
    run = WandbRun()
    run.start(config.wandb, root, config.as_dict(), os.getpid() if disclosure.metrics else None)
    run.log({}, {}, {"audit": (header, table)})
    run.finish({"verdict": lines})


class WandbReporter(Reporter):
    """Logs each round at that step. It must follow the folder's reporter, whose plots it sends."""

    def __init__(self, folder: RunFolder, config: Config, data: FederatedData, *, sends_tables: bool = True) -> None:
        self.folder, self.config, self.data, self.sends_tables = folder, config, data, sends_tables
        self.disclosure = Disclosure()
        self.run: WandbRun | WandbProcess | None = None
        self.told_of_images = False

    def on_start(self, outcome: Outcome) -> None:
        if is_switched_off(self.config.wandb):
            return
        mechanisms = [statement.callback for statement in outcome.privacy]
        self.disclosure = disclosure_of(
            self.config, private_data=self.data.private, mechanisms=mechanisms, protected=bool(mechanisms)
        )
        self.run = WandbProcess() if pays_off() else WandbRun()
        watched = os.getpid() if self.disclosure.metrics else None
        self.run.start(self.config.wandb, self.folder.path.resolve(), self.config.as_dict(), watched)
        self.run.plot_against("round")
        if not self.disclosure.metrics:
            log.info(METRICS_KEPT, self.folder.path)
            self.disclosure = _checked_against(self.data, self.disclosure)

    def on_round(self, report: RoundReport) -> None:
        if self.run is None:
            return
        sent = self.disclosure.of_report(report if self.sends_tables else replace(report, tables={}))
        is_withheld = (report.pictures or report.texts) and not self.disclosure.images
        if is_withheld and self.config.report.images is not False and not self.told_of_images:
            self.told_of_images = True
            log.info(
                "Your images and texts stay in %s. wandb.upload_private_images=true sends them.", self.folder.media
            )
        texts = {f"{name}_texts": table for name, table in sent.texts.items()}
        tables = {name: (table.columns, table.rows) for name, table in (sent.tables | texts).items()}
        # The last round stays open for the plots.
        self.run.log(sent.metrics, sent.pictures, tables, report.round, report.round < self.config.federation.rounds)

    def on_end(self, outcome: Outcome, finished: bool) -> None:
        if self.run is None:
            return
        names = plots.NAMES if finished and self.disclosure.metrics else ()
        paths = [path for name in names if (path := self.folder.media / f"{name}.png").exists()]
        if pictures := {f"plots/{path.stem}": str(path.resolve()) for path in paths}:
            self.run.log({"round": len(outcome.history)}, pictures, {}, len(outcome.history))
        self.run.finish(_disclosed(summarize(outcome, finished), self.disclosure), 0 if finished else 1)
