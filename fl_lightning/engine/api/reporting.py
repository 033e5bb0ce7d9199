"""What a run tells the outside, and the interface of those who listen."""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from fl_lightning.engine.api.results import AttackResult
from fl_lightning.errors import UserError
from fl_lightning.files import replacing, write_file
from fl_lightning.privacy.ledger import Statement
from fl_lightning.tasks import Task

Metrics = dict[str, Any]
"""Numbers by flat name. An epsilon without a guarantee is None, and an attack may name its setting in words."""

HELD_OUT_SCORE = re.compile(r"(global|site|clients)/.*(?<!examples)(?<!positives)(?<!negatives)")
"""Without the counts of examples, which mirror the training set's where the split is stratified."""


@dataclass(frozen=True)
class Finding:
    """One line of the closing table.

    Args:
        subject: The line's heading.
        text: What was found, in whole sentences.
        alarm: A guarantee was refuted. The command then exits with status 1.
    """

    subject: str
    text: str
    alarm: bool = False


@dataclass(frozen=True)
class Table:
    """Rows for a logger's table.

    Args:
        columns: The headings.
        rows: A cell is a number, a text or a uint8 picture (H, W, 3).
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(kw_only=True)
class RoundReport:
    """All that one round logged. Pictures and tables may show the clients' examples.

    Args:
        round: The round's number.
        metrics: Numbers by name.
        pictures: uint8 (H, W, 3), by name.
        tables: By name.
        texts: Tables that quote the clients' texts, by name. They go only where pictures may.
    """

    round: int
    metrics: Metrics = field(default_factory=dict)
    pictures: dict[str, np.ndarray] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    texts: dict[str, Table] = field(default_factory=dict)

    def save_pictures(self, folder: Path) -> None:
        """Writes each picture as a PNG, and each table of texts as JSON."""

        def path(name: str, suffix: str) -> Path:
            return folder / f"{name.replace('/', '_')}_round_{self.round}.{suffix}"

        for name, picture in self.pictures.items():
            with replacing(path(name, "png")) as file:
                Image.fromarray(picture).save(file, format="png", compress_level=3)
        for name, table in self.texts.items():
            write_file(path(name, "json"), json.dumps(asdict(table), indent=1, ensure_ascii=False).encode())


@dataclass(kw_only=True)
class Outcome:
    """A run so far.

    Args:
        history: The metrics, one row a round.
        privacy: Each mechanism's statement.
        findings: The callbacks' lines for the closing table.
        engine: What trained the clients: `sequential`, `stacked` or `trainer`.
        attacks: Each attack's verdicts.
        task: What the model was scored as, where that was declared or confirmed.
        local_states: With `local`, each client's own parameters and buffers. To get its model from the global one,
            call `module.load_state_dict(outcome.local_states[client], strict=False)`.
    """

    history: list[Metrics]
    privacy: list[Statement]
    findings: list[Finding]
    engine: str
    attacks: list[AttackResult] = field(default_factory=list)
    task: Task | None = None
    local_states: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)

    @property
    def metrics(self) -> Metrics:
        """The last value of every metric."""
        return last_values(self.history)


@dataclass(frozen=True, kw_only=True)
class Disclosure:
    """What may go to a service such as W&B. By default: the round, each epsilon and the scores on held-out data.

    It is a list of what is allowed, so whatever a new callback or a user's module logs stays behind.

    Args:
        metrics: Also every other figure, although it comes from the training data without noise.
        images: Also pictures and texts, which may show the clients' examples.
        scores: The scores on held-out data. False where that holds training records.
        callbacks: The keys of the run's callbacks. One that is called `site` logs no held-out scores.
        mechanisms: The keys of those that make a privacy statement.
    """

    metrics: bool = False
    images: bool = False
    scores: bool = True
    callbacks: Collection[str] = ()
    mechanisms: Collection[str] = ()

    def of_metrics(self, metrics: Mapping[str, Any]) -> Metrics:
        """Those that may go."""
        return {name: value for name, value in metrics.items() if self.metrics or self._allows(name, value)}

    def of_report(self, report: RoundReport) -> RoundReport:
        """The part that may go. A table may hold both pictures and figures."""
        return RoundReport(
            round=report.round,
            metrics=self.of_metrics(report.metrics),
            pictures=report.pictures if self.images else {},
            tables=report.tables if self.images and self.metrics else {},
            texts=report.texts if self.images else {},
        )

    def _allows(self, name: str, value: Any) -> bool:
        key, _, rest = name.partition("/")
        if not isinstance(value, int | float | None):
            return False
        if key in self.mechanisms or key in self.callbacks:
            return key in self.mechanisms and rest == "epsilon"
        return name == "round" or (self.scores and HELD_OUT_SCORE.fullmatch(name) is not None)


def plain_value(name: str, value: Any) -> Any:
    """A logged value as Python's own number or text, which checkpoints and JSON can hold."""
    if isinstance(value, np.generic | np.ndarray | Tensor):
        if math.prod(value.shape) != 1:
            raise UserError(f"{name} is logged with the shape {tuple(value.shape)}; a metric is one number or a text")
        return value.item()
    return value


def last_values(history: Sequence[Mapping[str, Any]]) -> Metrics:
    return {name: value for row in history for name, value in row.items()}


class Reporter:
    """Listens to a run, in the first process only."""

    def on_start(self, outcome: Outcome) -> None:
        """Everything has been checked, and training begins. After a resume the history holds the earlier rounds."""

    def on_round(self, report: RoundReport) -> None:
        """A round has been committed and scored."""

    def on_end(self, outcome: Outcome, finished: bool) -> None:
        """Also called, with `finished` false, when the run stops early."""
