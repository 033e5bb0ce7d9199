"""Writes a run into its folder."""

import csv
import io
from collections.abc import Sequence

from fl_lightning.app.config.files import to_yaml
from fl_lightning.app.config.schema import Config
from fl_lightning.app.prediction.description import write_model
from fl_lightning.app.reports import examples, plots
from fl_lightning.app.reports.page import runs_page
from fl_lightning.app.run.folder import RunFolder, json_bytes
from fl_lightning.app.run.summary import summarize
from fl_lightning.engine.api.reporting import Metrics, Outcome, Reporter, RoundReport
from fl_lightning.engine.hosts.simulation import Loop
from fl_lightning.engine.metrics import site_tests
from fl_lightning.errors import RunError
from fl_lightning.files import write_file
from fl_lightning.tasks import Objective, Scored

MOST_SITE_CURVES = 8


class FolderReporter(Reporter):
    """Keeps a run's folder up to date.

    Args:
        folder: Where to write.
        config: The run's resolved config.
        loop: The run. Its module holds the global weights when it ends.
        draws: Whether it ends with the plots and the page.
    """

    def __init__(self, folder: RunFolder, config: Config, loop: Loop, *, draws: bool = True) -> None:
        self.folder, self.config, self.loop, self.draws = folder, config, loop, draws
        self.module, self.data = loop.evaluator.module, loop.data
        self.rows: list[Metrics] = []
        self.columns: dict[str, None] = {"round": None}

    def on_start(self, outcome: Outcome) -> None:
        if self.folder.summary.exists() and len(outcome.history) < self.config.federation.rounds:
            # A run that is extended and then killed must not pass for finished.
            write_file(self.folder.summary, json_bytes(summarize(outcome, False)))
        write_file(self.folder.config, to_yaml(self.config.as_stored()).encode())
        self.folder.media.mkdir(exist_ok=True)
        # The checkpoint's rows replace the file's, which may run ahead of it or end in half a line.
        self.rows = list(self.loop.history)
        self._rewrite()

    def on_round(self, report: RoundReport) -> None:
        self.rows.append(report.metrics)
        try:
            if report.metrics.keys() <= self.columns.keys():
                with self.folder.metrics.open("ab") as file:
                    file.write(self._csv([report.metrics], header=False))
            else:
                self._rewrite()
            report.save_pictures(self.folder.media)
        except OSError as error:
            raise RunError(f"cannot write to {self.folder.path}: {error}. The last checkpoint is unchanged") from error

    def on_end(self, outcome: Outcome, finished: bool) -> None:
        if not outcome.history:
            return
        known = self.config, self.loop.evaluator, self.data, outcome
        write_model(*known, self.folder, finished=finished)
        for client, state in outcome.local_states.items():
            folder = RunFolder(self.folder.sites / str(client))
            folder.path.mkdir(parents=True, exist_ok=True)
            with self.loop.model.local.holding(state):
                write_model(*known, folder, finished=finished, site=self._site_name(client))
        task = outcome.task
        objective = task.objective.at_threshold(outcome.metrics.get("global/threshold")) if task else Objective()
        tests = self._scored_tests() if finished else {}
        charts = objective.charts(tests) if tests else {}
        summary = summarize(outcome, finished) | objective.facts(next(iter(tests.values()), None))
        summary["charts"] = list(charts)
        if "positive" in summary:
            summary["findings"][0]["text"] += f" Positive means '{summary['positive']}'."
        write_file(self.folder.summary, json_bytes(summary))
        if finished and self.draws:
            pictures = plots.run_plots(outcome.history) | {"class_counts": plots.class_counts(self.data)}
            pictures |= {name: plots.drawn(chart) for name, chart in charts.items()}
            shows_examples = tests and not outcome.local_states
            pictures[examples.PREDICTIONS] = self._predictions(objective, tests["test set"]) if shows_examples else None
            for name, png in pictures.items():
                if png is not None:
                    write_file(self.folder.media / f"{name}.png", png)
            write_file(self.folder.path / "report.html", runs_page([self.folder]))

    def _site_name(self, client: int) -> str:
        return str(self.data.reported_sites[client] if self.data.reported_sites else client)

    def _scored_by_site_models(self) -> dict[str, Scored]:
        loop, found = self.loop, {}
        tests, are_own = site_tests(self.data, states := loop.local_states)
        for client, samples in tests.items():
            with loop.batch_parts.applied(), loop.model.local.holding(states.get(client)):
                if samples and (scored := loop.evaluator.predict(loop.weights, samples)):
                    found[f"site {self._site_name(client)}"] = scored
        pooled = {"test set": Scored.joined(list(found.values()))} if found and are_own else {}
        return pooled | dict(list(found.items())[:MOST_SITE_CURVES])

    def _scored_tests(self) -> dict[str, Scored]:
        """The whole test set, and then each site's where they are few enough to be drawn."""
        if self.loop.model.local:
            return self._scored_by_site_models()
        test, sites = self.data.reported_tests()[0], self.data.tests_by_site()
        tests = {"test set": test} if test else {}
        if test and len(sites) <= MOST_SITE_CURVES:
            tests |= {f"site {name}": samples for name, samples in sites.items()}
        with self.loop.batch_parts.applied():
            found = {name: self.loop.evaluator.predict(self.loop.weights, samples) for name, samples in tests.items()}
        return {name: scored for name, scored in found.items() if scored}

    def _predictions(self, objective: Objective, scored: Scored) -> bytes | None:
        loop, test = self.loop, self.data.reported_tests()[0]
        if test is None or not (captions := objective.examples_to_show(scored)):
            return None
        with loop.batch_parts.applied():
            shown = [(caption, *loop.evaluator.answer(loop.weights, test, row)) for row, caption in captions.items()]
        return plots.drawn(objective.chart_of_examples(shown))  # type: ignore[arg-type]

    def _rewrite(self) -> None:
        self.columns |= dict.fromkeys(name for row in self.rows for name in row)
        write_file(self.folder.metrics, self._csv(self.rows, header=True))

    def _csv(self, rows: Sequence[Metrics], *, header: bool) -> bytes:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(self.columns), lineterminator="\n")
        if header:
            writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()
