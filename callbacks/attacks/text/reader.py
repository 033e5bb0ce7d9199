"""The attacker of a text model. It has an update and the model that it came from, and knows nothing of the batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fl_lightning import Setup, Stream
from fl_lightning.callbacks.attacks.analytic.rows import UsedRows
from fl_lightning.callbacks.attacks.client_optimizer import ClientOptimizer
from fl_lightning.callbacks.attacks.observations import Observation
from fl_lightning.callbacks.attacks.text.graph import TextGraph, TokenLayer
from fl_lightning.callbacks.attacks.text.model import TextModel
from fl_lightning.callbacks.attacks.text.sentences import Sentence, longest_of, prefixes_in, with_last_tokens
from fl_lightning.callbacks.attacks.text.spans import LayerUpdate, Span, is_noise
from fl_lightning.callbacks.attacks.text.tokens import ROWS_AT_ONCE, TokenSearch, predicted_tokens
from fl_lightning.callbacks.attacks.text.watching import as_rows

MOST_LAYERS = 4
"""So many are tried for the tokens' order."""
WIDE = 1024
"""A layer that is wider than this and than the first one is not worth its time."""


@dataclass
class TextReading:
    """What was read from one update.

    Args:
        tokens: For each token of the vocabulary, whether it is taken to be in the batch.
        sentences: As token ids.
        room: How many different tokens the layer that was read can tell apart.
        is_noise: Whether that layer's update is noise, as far as its spectrum shows.
    """

    tokens: Tensor
    sentences: list[Sentence]
    room: int
    is_noise: bool


class TextReader:
    """Reads one observation."""

    def __init__(self, setup: Setup, graph: TextGraph, seen: Observation, optimizer: ClientOptimizer) -> None:
        self.graph, self.optimizer, self.model = graph, optimizer, TextModel(setup, graph, seen.typical_weights)
        self.increments, self.weights = setup.layout.named(seen.increment), setup.layout.named(seen.weights)
        # LoRA's A gets no gradient while its B is still zero.
        self.layers = [layer for layer in graph.trained if layer is not graph.head and self._has_moved(layer)]

    def read(self, looked_up: UsedRows | None, stream: Stream) -> TextReading:
        """`looked_up` is what the embedding shows, where it is trained and the output layer does not share it."""
        tokens, are_known = looked_up or (torch.zeros(self.graph.vocabulary, dtype=torch.bool), False)
        first, room, hides = self._first_layer(), 0, looked_up is not None and not are_known
        if first is not None:
            update, weights = self._matrices(first)
            room, hides = 0 if first.sees_context else min(update.shape), is_noise(update)
        if first is not None and not hides and not are_known:
            search = TokenSearch(self.model, first, stream)
            exact = search.exact(LayerUpdate.with_even_rounding(update, weights))
            tokens[search.soft(LayerUpdate.plain(update)) if exact is None else exact] = True
        head = self._head_update()
        if head is not None:
            tokens[predicted_tokens(head)] = True
        sentences = self._sentences(tokens.nonzero()[:, 0]) if tokens.any() and not hides else []
        if sentences and head is not None:
            sentences = with_last_tokens(sentences, self.model, head)
            tokens[[sentence[-1] for sentence in sentences]] = True
        return TextReading(tokens, sentences, self.graph.vocabulary if are_known else room, hides)

    def _first_layer(self) -> TokenLayer | None:
        """The widest of those that get each token by itself, or else the first that is trained."""
        alone = [layer for layer in self.layers if not layer.sees_context] or self.layers[:1]
        return max(alone, key=lambda layer: (min(layer.width, self._outputs(layer)), layer.width), default=None)

    def _sentences(self, tokens: Tensor) -> list[Sentence]:
        widest = max(WIDE, self.graph.layers[0].width)
        layers = [layer for layer in self.layers if layer.sees_context and layer.width <= widest]
        best: list[Sentence] = []
        for layer in layers[:MOST_LAYERS] if self.graph.is_causal else ():
            span = Span.of(LayerUpdate.with_even_rounding(*self._matrices(layer)))
            if span is None or len(tokens) > 4 * layer.width:
                continue
            best = max(best, prefixes_in(span, self.model, layer, tokens), key=len)
            if len(best) >= 0.9 * span.rank:
                break
        return longest_of(best)

    def _matrices(self, layer: TokenLayer) -> tuple[Tensor, Tensor]:
        """The update and the weights of all that gets the layer's inputs, as (inputs, outputs) on the CPU."""

        def joined(parts: list[Tensor]) -> Tensor:
            parts = [as_rows(part).flatten(0, -2) for part in parts]
            turned = [part.T if first else part for part, first in zip(parts, layer.trained.values(), strict=True)]
            return torch.cat(turned, dim=1).cpu().double()

        updates = [self.optimizer.without_decay(self.increments[name], self.weights[name]) for name in layer.trained]
        return joined(updates), joined([self.weights[name] for name in layer.trained])

    def _head_update(self) -> Tensor | None:
        """As (vocabulary, width). It may be half of the model, so it is not taken to float64."""
        if self.graph.head is None or (name := self.graph.head.first) not in self.increments:
            return None
        update, weights = self.increments[name], self.weights[name]
        if self.optimizer.option("weight_decay"):
            update = update.clone()
            for piece, own in zip(update.split(ROWS_AT_ONCE), weights.split(ROWS_AT_ONCE), strict=True):
                piece.copy_(self.optimizer.without_decay(piece, own))
        return update if self.graph.head.trained[name] else update.T

    def _outputs(self, layer: TokenLayer) -> int:
        return sum(self.weights[name].numel() for name in layer.trained) // layer.width

    def _has_moved(self, layer: TokenLayer) -> bool:
        """By more than weight decay and its rounding, judged by a corner of each weight."""
        corners = [(self.increments[name][:64], self.weights[name][:64]) for name in layer.trained]
        rounding = 1e-7 * self.optimizer.steps**0.5 * bool(self.optimizer.option("weight_decay"))
        return any(self.optimizer.without_decay(step, own).norm() > rounding * own.norm() for step, own in corners)
