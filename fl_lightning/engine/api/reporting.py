"""What a run tells the outside, and the interface of those who listen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from fl_lightning.engine.api.results import AttackResult
from fl_lightning.errors import UserError
from fl_lightning.privacy.ledger import Statement

Metrics = dict[str, Any]
"""Numbers by flat name. An epsilon without a guarantee is None, and an attack may name its setting in words."""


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
    """

    round: int
    metrics: Metrics = field(default_factory=dict)
    pictures: dict[str, np.ndarray] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)


@dataclass(kw_only=True)
class Outcome:
    """A run so far.

    Args:
        history: The metrics, one row a round.
        privacy: Each mechanism's statement.
        findings: The callbacks' lines for the closing table.
        engine: What trained the clients: `sequential`, `stacked` or `trainer`.
        attacks: Each attack's verdicts.
    """

    history: list[Metrics]
    privacy: list[Statement]
    findings: list[Finding]
    engine: str
    attacks: list[AttackResult] = field(default_factory=list)

    @property
    def metrics(self) -> Metrics:
        """The last value of every metric."""
        return last_values(self.history)


def plain_value(name: str, value: Any) -> Any:
    """A logged value as Python's own number or text, which checkpoints and JSON can hold."""
    if isinstance(value, np.generic | np.ndarray | Tensor):
        if math.prod(value.shape) != 1:
            raise UserError(f"{name} is logged with the shape {tuple(value.shape)}; a metric is one number or a text")
        return value.item()
    return value


def last_values(history: Sequence[Metrics]) -> Metrics:
    return {name: value for row in history for name, value in row.items()}


class Reporter:
    """Listens to a run, in the first process only."""

    def on_start(self, outcome: Outcome) -> None:
        """Everything has been checked, and training begins. After a resume the history holds the earlier rounds."""

    def on_round(self, report: RoundReport) -> None:
        """A round has been committed and scored."""

    def on_end(self, outcome: Outcome, finished: bool) -> None:
        """Also called, with `finished` false, when the run stops early."""
