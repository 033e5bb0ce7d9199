"""Writes a run into its folder."""

import csv
import io
from collections.abc import Sequence

import torch
from lightning.pytorch import LightningModule
from PIL import Image

from fl_lightning.app.config.files import to_yaml
from fl_lightning.app.config.schema import Config
from fl_lightning.app.reports import plots
from fl_lightning.app.reports.page import runs_page
from fl_lightning.app.run.folder import RunFolder, json_bytes
from fl_lightning.app.run.summary import summarize
from fl_lightning.engine.api.reporting import Metrics, Outcome, Reporter, RoundReport
from fl_lightning.engine.data.federated import FederatedData
from fl_lightning.errors import RunError
from fl_lightning.files import replacing, write_file


class FolderReporter(Reporter):
    def __init__(self, folder: RunFolder, config: Config, module: LightningModule, data: FederatedData) -> None:
        self.folder, self.config, self.module, self.data = folder, config, module, data
        self.rows: list[Metrics] = []
        self.columns: dict[str, None] = {"round": None}

    def on_start(self, outcome: Outcome) -> None:
        write_file(self.folder.config, to_yaml(self.config.as_dict() | {"output_dir": None}).encode())
        self.folder.media.mkdir(exist_ok=True)
        # The checkpoint's rows replace the file's, which may run ahead of it or end in half a line.
        self.rows = list(outcome.history)
        self._rewrite()

    def on_round(self, report: RoundReport) -> None:
        self.rows.append(report.metrics)
        try:
            if report.metrics.keys() <= self.columns.keys():
                with self.folder.metrics.open("ab") as file:
                    file.write(self._csv([report.metrics], header=False))
            else:
                self._rewrite()
            for name, picture in report.pictures.items():
                Image.fromarray(picture).save(self.folder.media / f"{name.replace('/', '_')}_round_{report.round}.png")
        except OSError as error:
            raise RunError(f"cannot write to {self.folder.path}: {error}. The last checkpoint is unchanged") from error

    def on_end(self, outcome: Outcome, finished: bool) -> None:
        if not outcome.history:
            return
        with replacing(self.folder.path / "model.pt") as file:
            state = self.module.state_dict().items()
            torch.save({name: each.cpu().contiguous() if torch.is_tensor(each) else each for name, each in state}, file)
        classes = self.data.task.class_names if self.data.task else ()
        write_file(self.folder.summary, json_bytes(summarize(outcome, finished) | {"classes": classes}))
        if finished:
            for name, png in (
                plots.run_plots(outcome.history) | {"class_counts": plots.class_counts(self.data)}
            ).items():
                if png is not None:
                    write_file(self.folder.media / f"{name}.png", png)
            write_file(self.folder.path / "report.html", runs_page([self.folder]))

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
