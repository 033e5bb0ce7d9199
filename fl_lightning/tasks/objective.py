"""The objective: all that is known about a task's labels, and about a model's outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fl_lightning.privacy.held_out import NoisySums

NoisyFit = Callable[[Tensor, Callable[[NoisySums], Any]], Any]
"""From which held-out examples count (N,) and an estimate over noisy sums of them, to the estimate's result."""


@dataclass(frozen=True)
class Measure:
    """How a metric is ranked and shown.

    Args:
        words: Its name in a sentence.
        higher_is_better: Which way a search goes.
        percent: Whether it is shown as a percentage.
        meaning: A sentence for a reader who does not know it.
        format: Of its figure, where that is no percentage.
    """

    words: str
    higher_is_better: bool = True
    percent: bool = False
    meaning: str = ""
    format: str = ".4g"

    def figure(self, value: float) -> str:
        return format(value, ".1%" if self.percent else self.format)


LOSS = Measure("loss", higher_is_better=False, meaning="A lower loss is better.")


@dataclass(frozen=True)
class Scored:
    """A model's answers on some examples, one a row, on the CPU.

    Args:
        outputs: As `Objective.statistics` left them.
        labels: Likewise.
        losses: Each example's.
        patients: A number for each example's patient, where they are known.
    """

    outputs: Tensor
    labels: Tensor
    losses: Tensor
    patients: Tensor | None = None

    def __len__(self) -> int:
        return len(self.losses)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        columns = (getattr(self, column.name) for column in fields(self))
        return type(self)(*(None if column is None else column[rows] for column in columns))  # type: ignore[arg-type]

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        columns = ([getattr(part, column.name) for part in parts] for column in fields(cls))
        return cls(*(None if column[0] is None else torch.cat(column) for column in columns))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Chart:
    """A plot for a run's page. `draw` gets matplotlib axes that have the title and the axes' names already."""

    title: str
    x: str
    y: str
    draw: Callable[[Any], None]


@dataclass(frozen=True)
class Objective:
    """What is predicted, and how that is judged. A subclass needs `losses`; all else has a default.

    To give it settings, make it a frozen dataclass. Its fields are stored with the model, so they hold plain values.
    For a new kind of input too, subclass `Modality`, and set your module's `task` to `Task(objective, modality)`.

    Example:
        class Counts(Objective):
            measures = {"mae": Measure("mean absolute error", higher_is_better=False)}

            def losses(self, outputs, labels):
                return F.poisson_nll_loss(outputs[:, 0], labels, reduction="none")

            def metrics(self, scored):
                return {"mae": float((scored.outputs[:, 0].exp() - scored.labels).abs().mean())}
    """

    measures: ClassVar[Mapping[str, Measure]] = {}
    """The metrics that tables and pages show. By default the first is the main one."""
    roles: ClassVar[tuple[str, ...]] = ("label",)
    """The columns of a table that hold its labels, by their keys in `data.columns`."""
    offsets: ClassVar[int] = 0
    """How many parameters a shipped model trains beside its network, for `from_head`."""
    has_classes: ClassVar[bool] = False
    """Whether the outputs are logits of classes. Attacks then read class counts, and score by log odds."""
    has_logits: ClassVar[bool] = False
    """Whether outputs are logits, so that a module's last sigmoid or softmax is undone."""
    is_dense: ClassVar[bool] = False
    """Whether there are outputs for each pixel, which the shipped `unet` and `pixelwise` give."""

    @property
    def outputs(self) -> int:
        """The size of a model's head."""
        return 1

    @property
    def main_metric(self) -> str:
        return next(iter(self.measures), "loss")

    def measure(self, metric: str) -> Measure:
        return self.measures.get(metric, LOSS if metric == "loss" else Measure(metric.replace("_", " ")))

    def refusal(self, values: Sequence[float]) -> str | None:
        """Why one example's numbers in a file are no label, such as "a count cannot be negative"; None if they are."""
        return None

    def encoded(self, values: Tensor) -> Tensor:
        """The labels that a batch holds, from the numbers in the files (N, columns)."""
        return values.float().squeeze(1)

    def within(self, low: float, high: float) -> Self:
        """With what follows from the public range of its last role's column."""
        return self

    def from_head(self, head: Tensor, offsets: Tensor | None) -> Tensor:
        """A shipped model's outputs, from those of its network."""
        return head

    def aligned(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor] | None:
        """A batch in the form that the other methods take, or None if a model with these outputs has another job."""
        fits = outputs.numel() == len(labels) * self.outputs
        return (outputs.reshape(len(labels), -1), labels) if fits else None

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each example's loss (N,). It must depend on no other example, or DP-SGD cannot train by it."""
        raise NotImplementedError(f"{type(self).__name__} needs a method losses(outputs, labels)")

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """What a shipped model lowers on a batch. It may weigh the examples, or tie them together."""
        return self.losses(outputs, labels).mean()

    def statistics(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """What `metrics` needs of a batch, one row an example. Large outputs, such as masks, become counts here."""
        return outputs, labels

    def scored(self, outputs: Tensor, labels: Tensor) -> Scored:
        kept = (*self.statistics(outputs, labels), self.losses(outputs, labels))
        return Scored(*(column.cpu() for column in kept))

    def metrics(self, scored: Scored) -> dict[str, float]:
        """Scores beside the loss, by name. `NAME_low` and `NAME_high` are a 95% interval."""
        return {}

    def constant(self, labels: Tensor) -> dict[str, float]:
        """The metrics of the best answer that ignores the input, as far as they are known."""
        return {}

    def constant_on(self, scored: Scored) -> dict[str, float]:
        """`constant` for examples that were scored. It is not known where `statistics` has reduced their labels."""
        return self.constant(scored.labels) if type(self).statistics is Objective.statistics else {}

    def ranking_metrics(self, labels: Tensor) -> list[str]:
        """What models are ranked by on examples with these labels: the first of these that was measured."""
        return [self.main_metric]

    def beats_constant(self, metrics: Mapping[str, float], labels: Tensor, people: int) -> bool | None:
        """Whether these scores on so many people are better than `constant` beyond doubt. None: it is not known."""
        name, constants = self.main_metric, self.constant(labels)
        if name not in metrics or name not in constants:
            return None
        if self.measure(name).higher_is_better:
            return metrics.get(f"{name}_low", metrics[name]) > constants[name]
        return metrics.get(f"{name}_high", metrics[name]) < constants[name]

    def strata(self, labels: Tensor) -> Tensor:
        """A group for each example (N,), from 0 on. Partitions go by it, and members are matched within one."""
        return torch.zeros(len(labels), dtype=torch.long)

    def blank_labels(self, count: int) -> Tensor:
        """Labels of the right form, for trying a model where there are no examples."""
        return torch.zeros(count)

    def stand_in_labels(self, inputs: Tensor) -> Tensor:
        """Labels that make a batch of these inputs, where they come without any."""
        return self.blank_labels(len(inputs))

    def answers(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        """What `predictions` needs of a batch, one row an input."""
        return outputs

    def predictions(self, outputs: Tensor) -> dict[str, list]:
        """The columns that `predict` writes, `prediction` first."""
        first, *others = outputs.flatten(1).T.tolist()
        return {"prediction": first} | {f"output {number}": column for number, column in enumerate(others, 1)}

    def describe(self, metrics: Mapping[str, float]) -> str:
        """The scores in a phrase, for the closing table."""
        phrases = []
        for name in [name for name in self.measures if name in metrics] or ["loss"]:
            measure, low, high = self.measure(name), metrics.get(f"{name}_low"), metrics.get(f"{name}_high")
            interval = "" if low is None or high is None else f" ({measure.figure(low)} to {measure.figure(high)})"
            phrases.append(f"{measure.words} {measure.figure(metrics[name])}{interval}")
        return ", ".join(phrases)

    def charts(self, tests: Mapping[str, Scored]) -> dict[str, Chart]:
        """Plots by file name. `tests` has the whole test set first, and then each site's, by their captions."""
        return {}

    def examples_to_show(self, test: Scored) -> dict[int, str]:
        """The rows of the test set that `chart_of_examples` gets, with a caption for each."""
        return {}

    def chart_of_examples(self, examples: Sequence[tuple[str, Tensor, Tensor, Tensor]]) -> Chart:
        """From each one's caption, input, output and label. A page holds it only where it may hold examples."""
        raise NotImplementedError

    def label_counts(self, labels: Tensor) -> dict[str, int]:
        """How many examples are of each kind, for the plot of what each client holds."""
        return {}

    def facts(self, test: Scored | None) -> dict[str, Any]:
        """Plain values for a run's `summary.json`."""
        return {}

    @property
    def fitted_field(self) -> str | None:
        """The field that `fit` gives from held-out labels before training, if there is one."""
        return None

    def fit(self, labels: Tensor, sums: NoisySums | None) -> tuple[float, ...]:
        """The value of `fitted_field`. Under a guarantee there are `sums`, the only way from the labels to it."""
        raise NotImplementedError

    @property
    def needs_threshold(self) -> bool:
        """Whether the field `threshold` is to be chosen on validation data, by `choose_threshold`."""
        return False

    def choose_threshold(self, validation: Scored, noisy: NoisyFit | None) -> float:
        """Under a guarantee there is `noisy`, the only way from the examples to the result."""
        raise NotImplementedError

    def at_threshold(self, threshold: float | None) -> Self:
        return self if threshold is None else replace(self, threshold=threshold)  # type: ignore[call-arg]
