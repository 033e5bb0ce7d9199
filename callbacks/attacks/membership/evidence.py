"""A server's scores of the targets, from the updates or sums of all the rounds. A higher score means a member."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning import Stream
from fl_lightning.callbacks.attacks.examples import Whitening
from fl_lightning.callbacks.attacks.knowledge import Knowledge
from fl_lightning.callbacks.attacks.membership.final_model import confidences_of
from fl_lightning.callbacks.attacks.membership.targets import Targets
from fl_lightning.callbacks.attacks.model_copy import ModelCopy
from fl_lightning.callbacks.attacks.observations import Observation
from fl_lightning.toolkit.data import Samples

MOST_ROWS = 1024
PUBLIC_GRADIENTS, RIDGE = 300, 1e-3
MOST_COORDINATES = 2**17


@dataclass
class Evidence:
    """Adds each score up over the rounds.

    Args:
        totals: By the score's name, a sum for each example of the targets.
        rows: The first linear layer's whitened updates, where its inputs stay the same from round to round.
        examples: For each client that took part, how many examples it has used, counting repeats.
        rounds: How many were seen.
        fingerprint: That of the targets.
    """

    totals: dict[str, Tensor] = field(default_factory=dict)
    rows: Tensor | None = None
    examples: dict[int, int] = field(default_factory=dict)
    rounds: int = 0
    fingerprint: str | None = None

    def add(self, name: str, scores: Tensor) -> None:
        earlier = self.totals.get(name)
        self.totals[name] = scores if earlier is None or earlier.shape != scores.shape else earlier.cpu() + scores

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"totals": dict(self.totals), "examples": dict(self.examples)}


class UpdateAttacker:
    """Scores the targets against each round's observations. It never learns which of them are members."""

    def __init__(self, known: Knowledge) -> None:
        self.known, self.layer = known, next(iter(known.layers.dense), None)
        self._first_model = known.model(known.initial)
        self._whitening = self._whitening_of(self._first_model) if self.layer and self._gets_fixed_inputs() else None

    def study(self, seen: Sequence[Observation], targets: Targets, evidence: Evidence, stream: Stream | None) -> None:
        """Takes in one round.

        Args:
            seen: One update, or a sum and then any unlabelled updates.
            targets: The examples to score.
            evidence: Gets the scores.
            stream: For the gradient score. None: it is left out in this round.
        """
        whole, clients, parts = seen[0], seen[0].clients, seen[1:] or seen
        before, after = (confidences_of(targets, self.known, whole.weights_after(end), clients) for end in (0, 1))
        evidence.add("confidence", after - before)
        evidence.rounds += 1
        for client in clients:
            work = self.known.batchings[client]
            evidence.examples[client] = evidence.examples.get(client, 0) + work.steps * work.batch_size
        if self._whitening is not None:
            earlier = [] if evidence.rows is None else [evidence.rows.cpu()]
            rows = torch.cat([*earlier, self._whitening(self._rows(parts))])
            evidence.rows = principal_rows(rows, MOST_ROWS) if len(rows) > 2 * MOST_ROWS else rows
        if stream is None:
            return
        model, signs = self.known.model(whole.typical_weights), self.known.optimizer(whole.work).one_step.shows_signs
        increments = [part.increment.double() for part in parts]
        score = whitened_gradient(model, self.known.examples, increments, stream, signs=signs)
        evidence.add("gradient", targets.scores(score, clients))
        if self.layer is not None and self._whitening is None:
            whitening = self._whitening_of(model)
            score = self._row_space(model, whitening, whitening(self._rows(parts)), whole.examples)
            evidence.add("row_space", targets.scores(score, clients))

    def conclude(self, targets: Targets, evidence: Evidence) -> dict[str, Tensor]:
        """Every score, by name."""
        if evidence.rows is None or self._whitening is None:
            return dict(evidence.totals)
        members = sum(min(used, self.known.batchings[client].records) for client, used in evidence.examples.items())
        score = self._row_space(self._first_model, self._whitening, evidence.rows.cpu(), members)
        return evidence.totals | {"row_space": targets.scores(score)}

    def on_noise(self, targets: Targets, stream: Stream) -> Tensor | None:
        """The row-space score of an update of pure noise. It is high for unusual inputs, such as augmented ones."""
        if self.layer is None:
            return None
        whitening = self._whitening or self._whitening_of(self._first_model)
        rows = whitening(stream.normal_like(self._weight_in(self.known.initial).double()))
        return targets.scores(self._row_space(self._first_model, whitening, rows, len(targets.pair_clients)))

    def _row_space(self, model: ModelCopy, whitening: Whitening, rows: Tensor, members: int) -> Callable:
        score = row_space(rows, members)
        return lambda samples: score(whitening(self._inputs(model, samples)))

    def _rows(self, parts: Sequence[Observation]) -> Tensor:
        """Each update's are scaled to one length, since late rounds' small updates say as much as the first ones."""
        optimizer = self.known.optimizer(parts[0].work)
        rows = [optimizer.without_decay(*map(self._weight_in, (own.increment, own.weights))) for own in parts]
        return torch.cat([own / own.norm().clamp(min=1e-300) for own in rows])

    def _weight_in(self, vector: Tensor) -> Tensor:
        return self.known.layout.named(vector)[self.known.layers.dense[0].weight].cpu()

    def _inputs(self, model: ModelCopy, samples: Samples) -> Tensor:
        return model.layer_inputs(self.known.layers.dense[0].name, samples).double()

    def _whitening_of(self, model: ModelCopy) -> Whitening:
        return Whitening(self._inputs(model, self.known.examples))

    def _gets_fixed_inputs(self) -> bool:
        """Whether nothing in front of the layer is trained."""
        other, batch = self.known.model(0.5 * self.known.initial + 0.01), self.known.examples.head(2).whole()
        name = self.known.layers.dense[0].name
        return torch.equal(*(model.trace(batch, [name])[0].inputs for model in (self._first_model, other)))


def principal_rows(rows: Tensor, most: int) -> Tensor:
    """Orthogonal rows with the same span and spread, the longest first."""
    if len(rows) > rows.shape[1]:
        values, axes = torch.linalg.eigh(rows.T @ rows)
        return (axes * values.clamp(min=0).sqrt()).T.flip(0)[:most]
    return torch.linalg.eigh(rows @ rows.T).eigenvectors.T.flip(0)[:most] @ rows


def row_space(rows: Tensor, members: int) -> Callable[[Tensor], Tensor]:
    """A linear layer's update is spanned by its members' inputs. This scores how much of an input lies in that span.

    Args:
        rows: The whitened rows of the layer's updates.
        members: How many examples went into them.
    """
    # The whole space would hold every input.
    leading = principal_rows(rows, min(members, max(rows.shape[1] * 3 // 4, 1)))
    lengths = leading.norm(dim=1)
    basis = F.normalize(leading[lengths > 1e-5 * lengths.max()], dim=1, eps=1e-300)
    return lambda inputs: (F.normalize(inputs, dim=1) @ basis.T).norm(dim=1)


def whitened_gradient(
    model: ModelCopy, public: Samples, increments: Sequence[Tensor], stream: Stream, *, signs: bool
) -> Callable[[Samples], Tensor]:
    """Scores an example by the cosine of its gradient with the update, once both are rid of what public ones explain.

    Args:
        model: At the weights where the update's gradients were taken.
        public: Examples that are no members.
        increments: The update, or several of which any may hold the example.
        stream: Picks coordinates of a large model.
        signs: Whether the optimizer has divided each coordinate by its size already, as Adam does.
    """
    size = sum(map(torch.numel, model.trained.values()))
    coordinates = (
        stream.permutation(size)[:MOST_COORDINATES].to(model.device) if size > MOST_COORDINATES else slice(size)
    )
    known = torch.cat(list(model.gradients(public.head(PUBLIC_GRADIENTS), coordinates))).float().nan_to_num(0, 0, 0)
    sizes = known.square().mean(0)
    # A weight that few examples move says more about each of them.
    scales = (sizes + 0.01 * sizes.median() + 1e-6 * sizes.mean() + 1e-30).rsqrt()
    known = known * scales
    gram = (known @ known.T).double().cpu()
    identity = torch.eye(len(gram), dtype=gram.dtype)
    inverse = torch.linalg.inv(gram + (RIDGE * gram.diagonal().mean() + 1e-30) * identity)

    def unexplained(rows: Tensor) -> Tensor:
        return rows - ((rows @ known.T).cpu().double() @ inverse).to(known) @ known

    descents = torch.stack([-F.normalize(step.to(model.device)[coordinates], dim=0, eps=1e-300) for step in increments])
    descents = F.normalize(unexplained(F.normalize(descents.float() * (1 if signs else scales), dim=1)), dim=1)

    def score(samples: Samples) -> Tensor:
        parts = (F.normalize(part.float() * scales, dim=1, eps=1e-30) for part in model.gradients(samples, coordinates))
        return torch.cat([(F.normalize(unexplained(part), dim=1) @ descents.T).amax(1).cpu() for part in parts])

    return score
