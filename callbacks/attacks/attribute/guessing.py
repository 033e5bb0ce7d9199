"""The attacker's side: it knows a row and its label but for one column, has public rows, and can ask the model."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning import inputs_of, labels_of
from fl_lightning.callbacks.attacks.examples import Transferred
from fl_lightning.tasks import Column
from fl_lightning.toolkit.batches import map_inputs
from fl_lightning.toolkit.data import Samples

MOST_VALUES = 24
"""So many values are tried. A column of numbers with more is guessed by its quarter."""
QUARTERS, TRIES_A_QUARTER = 4, 3
MOST_CLASSES = 32
TRUST = {"mild": 1.0, "strict": 4.0}
"""The powers to which the model's likelihood is raised. The more a model has memorized, the better a high one does."""

Likelihood = Callable[[Samples], Tensor]
"""For each row, the logarithm of how well the model fits it."""


class HiddenColumn:
    """The answers that a column allows, the values that are tried for each, and an imputer fitted on public rows."""

    def __init__(self, column: Column, public: Samples) -> None:
        self.column, rows = column, rows_of(public)
        cells = self._cells(rows)
        values, counts = cells.unique(return_counts=True)
        self._edges: Tensor | None = None
        if column.categories is None and len(values) > MOST_VALUES:
            numbers = cells[cells.isfinite()]
            self._edges = numbers.quantile(torch.arange(1, QUARTERS) / QUARTERS).unique()
            steps = (torch.arange(QUARTERS * TRIES_A_QUARTER) + 0.5) / (QUARTERS * TRIES_A_QUARTER)
            values = torch.cat([numbers.quantile(steps, interpolation="nearest").unique(), values[values.isinf()]])
        else:
            values = values[counts.argsort(descending=True, stable=True)[:MOST_VALUES]]
        # Each value is tried as the inputs that a public row has for it.
        tried = rows[(cells == values[:, None]).long().argmax(1)]
        self._tried = tried[:, column.inputs]
        self.answers, self._answer_of_tried = self.truth(tried).unique(return_inverse=True)
        self._public, self._label_values = public, _classes_in(public)

    @property
    def varies(self) -> bool:
        return len(self.answers) > 1

    @property
    def is_by_quarter(self) -> bool:
        return self._edges is not None

    def truth(self, rows: Tensor) -> Tensor:
        """The right answer for each whole row: its value, or the number of its quarter. Infinity is an empty cell."""
        cells = self._cells(rows)
        return cells if self._edges is None else torch.where(cells.isinf(), cells, torch.bucketize(cells, self._edges))

    def imputer(self) -> Callable[[Samples], Tensor]:
        """Gives the logarithm of each answer's chance, from the other columns and the label, without the model."""
        from sklearn.exceptions import ConvergenceWarning  # With pandas, it would add half a second to every start.
        from sklearn.linear_model import LogisticRegression

        known, truth = self._known_of(self._public), self.truth(rows_of(self._public))
        is_answer = torch.isin(truth, self.answers)
        centre, spread = known.mean(0), known.std(0).clamp(min=1e-6)
        # Rare categories are not scaled up, or the imputer would trust a few rows too far.
        spread = spread.masked_fill(((known == 0) | (known == 1)).all(0) | (spread <= 1e-6), 1)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fitted = LogisticRegression(max_iter=200).fit(
                ((known - centre) / spread)[is_answer], torch.searchsorted(self.answers, truth[is_answer])
            )

        def log_chances(samples: Samples) -> Tensor:
            chances = fitted.predict_proba((self._known_of(samples) - centre) / spread)
            return torch.from_numpy(chances).clamp(min=1e-12).log()

        return log_chances

    def guesses(self, samples: Samples, prior: Tensor, likelihood: Likelihood) -> dict[str, Tensor]:
        """By the setting's name, each row's likeliest answer, given the `prior` and that the row was trained on."""
        fits = torch.stack([likelihood(Transferred(samples, partial(self._filled, cell))) for cell in self._tried], 1)
        guesses = {}
        for name, trust in TRUST.items():
            parts = (trust * fits[:, self._answer_of_tried == answer] for answer in range(len(self.answers)))
            evidence = torch.stack([part.logsumexp(1) - torch.tensor(part.shape[1]).log() for part in parts], 1)
            guesses[name] = self.answers[(prior + evidence).argmax(1)]
        return guesses

    def _filled(self, cell: Tensor, batch: object) -> object:
        def fill(rows: Tensor) -> Tensor:
            rows = rows.clone()
            rows[:, self.column.inputs] = cell.to(rows)
            return rows

        return map_inputs(batch, fill)

    def _cells(self, rows: Tensor) -> Tensor:
        return self.column.cells(rows).nan_to_num(torch.inf)

    def _known_of(self, samples: Samples) -> Tensor:
        """All that the attacker knows of these rows."""
        batch, hidden = samples.whole(), self.column.inputs
        rows, labels = inputs_of(batch).cpu().double(), labels_of(batch)
        parts = [rows[:, : hidden.start], rows[:, hidden.stop :], rows.new_zeros(len(rows), 1)]
        if labels is not None and labels.shape[:1] == rows.shape[:1]:
            labels = labels.cpu().double().reshape(len(rows), -1)
            parts.append(labels if self._label_values is None else (labels == self._label_values).double())
        return torch.cat(parts, 1).nan_to_num(0, 0, 0)


def likelihood_of(confidence: Callable[[Samples], Tensor], public: Samples, *, are_log_odds: bool) -> Likelihood:
    """A classifier gives the label's chance. Any other loss has its own scale, so its rank in public rows counts."""
    if are_log_odds:
        return lambda samples: F.logsigmoid(confidence(samples).cpu())
    ranked = confidence(public).nan_to_num().sort().values
    return lambda samples: ((torch.searchsorted(ranked, confidence(samples).nan_to_num()) + 1) / len(ranked)).log()


def rows_of(samples: Samples) -> Tensor:
    return inputs_of(samples.whole()).float().cpu()


def _classes_in(public: Samples) -> Tensor | None:
    """The labels' values, where a row has one label and it takes few."""
    labels = labels_of(public.whole())
    if labels is None or labels.numel() != len(public) or len(values := labels.unique()) > MOST_CLASSES:
        return None
    return values.cpu().double()
