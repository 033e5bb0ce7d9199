"""Finds the weights that the records can share, since their gradients can be taken apart by record afterwards.

That holds where nothing but linear layers, embeddings or one convolution read a weight. Each record's gradient then
follows from those layers' inputs and the gradients at their outputs.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fl_lightning.engine.accelerate.kernels import products
from fl_lightning.engine.accelerate.tracing.rules import TRANSPOSED, arguments_of
from fl_lightning.engine.accelerate.tracing.tape import Call, Symbol
from fl_lightning.engine.gradients import layer_terms
from fl_lightning.engine.gradients.layer_terms import Term

SMALL = 1024
CONVOLUTIONS = (F.conv2d, F.conv3d, *TRANSPOSED)
TRANSPOSITIONS = (Tensor.t, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]

Readers = Mapping[Symbol, Sequence[Call | None]]
Signals = Mapping[Call, tuple[Tensor, Tensor]]
"""For each layer that the loss depends on, its input and the gradient at its output, with a row for each record."""
PendingTerm = tuple[Callable[..., Term], Sequence[Tensor]]
"""Makes one parameter's term from tensors that have a row for each record."""


class Layer(NamedTuple):
    """A call that uses a weight, or its transpose, and the call's arguments by name."""

    call: Call
    arguments: dict[str, Any]
    is_transposed: bool

    @property
    def positions(self) -> int:
        """How many times the weight is applied to one record."""
        if self.call.function is F.embedding:
            return self.arguments["input"].shape.numel()
        rows = self.arguments["input"] if self.call.function in TRANSPOSED else self.call.results[0]
        return rows.shape.numel() // self.arguments["weight"].shape[0]

    @property
    def is_ghost(self) -> bool:
        shape = self.arguments["weight"].shape
        return layer_terms.is_ghost(self.positions, shape[1:].numel(), shape[0])


class SharedWeight(NamedTuple):
    """A parameter, and all the layers that use it."""

    parameter: Tensor
    layers: list[Layer]

    @property
    def values_a_record(self) -> int:
        """About as many as its term holds beside the activations."""
        first = self.layers[0]
        if len(self.layers) > 1 or first.call.function is F.embedding:
            return 0
        return first.positions * self.parameter[0].numel() if first.is_ghost else self.parameter.numel()

    def terms(self, signals: Signals) -> list[PendingTerm]:
        """One, or none where the loss does not depend on the weight."""
        reached = [(layer, *signals[layer.call]) for layer in self.layers if layer.call in signals]
        if len(reached) != 1:
            factors = [factor for own in reached for factor in _factors(*own)]
            return [(partial(layer_terms.tied_term, self.parameter), factors)] if factors else []
        layer, x, g = reached[0]
        if layer.call.function in CONVOLUTIONS:
            return [self._convolution_term(layer, x, g)]
        left, right = _factors(layer, x, g)
        if layer.call.function is F.embedding:
            return [(partial(layer_terms.embedding_term, self.parameter), [left, right])]
        if layer.is_ghost:
            return [(partial(layer_terms.linear_term, self.parameter), [right, left])]
        # With AVX2, torch's product is the faster.
        if products.INSTRUCTIONS == "avx512" and products.fits_weight_gradients(right, right.shape[2]):
            gradients = products.weight_gradients(left[:, None], right[:, None], products.Window())
        else:
            gradients = left.mT @ right
        return [(partial(layer_terms.explicit_term, self.parameter), [gradients])]

    def _convolution_term(self, layer: Layer, x: Tensor, g: Tensor) -> PendingTerm:
        shape = layer.arguments["weight"].shape
        window = products.Window.of(shape[2:], *(layer.arguments[name] for name in ("stride", "padding", "dilation")))
        # A transposed convolution's weight is that of the convolution from its output back to its input.
        x, g = (g, x) if layer.call.function in TRANSPOSED else (x, g)
        if layer.is_ghost or not products.fits_weight_gradients(x, shape[0]):
            return partial(layer_terms.convolution_term, self.parameter, window), [x, g]
        gradients = products.weight_gradients(x.movedim(2, -1), g.movedim(2, -1), window)
        return partial(_kernel_term, self.parameter), [gradients]


def shared_weight(symbol: Symbol, parameter: Tensor, readers: Readers) -> SharedWeight | None:
    """None where each record needs a copy of its own, or is better off with one."""
    found = list(_layers_using(symbol, readers, is_transposed=False))
    layers = [layer for layer in found if layer is not None]
    if not layers or len(layers) < len(found):
        return None
    if len(layers) > 1:
        positions = sum(layer.positions for layer in layers if layer.call.function is F.linear)
        if parameter.ndim != 2 or not layer_terms.is_ghost(positions, *parameter.shape):
            return None
    return SharedWeight(parameter, layers)


def bias_gradients(layer: Layer, g: Tensor) -> Tensor:
    channels = g.ndim - 1 if layer.call.function is F.linear else 2
    positions = [axis for axis in range(1, g.ndim) if axis != channels]
    return g.sum(positions) if positions else g


def explicit_terms(gradients: Sequence[tuple[Tensor, Tensor]]) -> list[PendingTerm]:
    """For parameters with their records' gradients. The small ones of one dtype make one term."""
    groups = defaultdict(list)
    for parameter, rows in gradients:
        groups[parameter.dtype if parameter.numel() <= SMALL else id(parameter)].append((parameter, rows))
    columns = (zip(*group, strict=True) for group in groups.values())
    return [(partial(layer_terms.joined_term, parameters), rows) for parameters, rows in columns]


def _layers_using(symbol: Symbol, readers: Readers, *, is_transposed: bool) -> Iterator[Layer | None]:
    """None for a use of any other kind."""
    for call in readers.get(symbol, []):
        if call is None or not call.with_gradient:
            yield None
        elif call.function in TRANSPOSITIONS and len(symbol.shape) == 2:
            yield from _layers_using(call.results[0], readers, is_transposed=not is_transposed)
        elif call.function is Tensor.unsqueeze and len(symbol.shape) == 3 and call.args[1:] == (-2,):
            # A 1-D convolution is on the tape as a 2-D one.
            yield from _layers_using(call.results[0], readers, is_transposed=False)
        elif call.function in (F.linear, F.embedding, *CONVOLUTIONS):
            layer = Layer(call, arguments_of(call), is_transposed)
            is_weight = layer.arguments["weight"] is symbol and call.reads.count(symbol) == 1
            yield layer if is_weight and _is_plain(layer) else None
        else:
            yield None


def _is_plain(layer: Layer) -> bool:
    function, arguments = layer.call.function, layer.arguments
    shape, bias = arguments["weight"].shape, arguments.get("bias")
    if function is F.embedding:
        return len(shape) == 2 and not layer.is_transposed
    if function is F.linear:
        return len(shape) == 2 and (bias is None or bias.shape == shape[:1])
    if function in TRANSPOSED:
        window = products.Window.of(shape[2:], arguments["stride"], arguments["output_padding"], 1)
        if any(map(operator.ge, window.padding, window.stride)):
            return False
    is_batched = len(arguments["input"].shape) == len(shape)
    return is_batched and arguments["groups"] == 1 and not isinstance(arguments["padding"], str)


def _factors(layer: Layer, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """A record's gradient is left^T right. An embedding's left factor is its tokens, which stand for one-hot rows."""
    if layer.call.function is F.linear:
        return (_in_rows(x), _in_rows(g)) if layer.is_transposed else (_in_rows(g), _in_rows(x))
    tokens, g, padding = x.reshape(len(x), -1).long(), _in_rows(g), layer.arguments["padding_idx"]
    if padding is not None:
        g = g.masked_fill((tokens == padding % layer.arguments["weight"].shape[0])[..., None], 0)
    return tokens, g


def _in_rows(tensor: Tensor) -> Tensor:
    """(records, positions, channels), from a tensor whose channels are last."""
    return tensor.reshape(len(tensor), -1, tensor.shape[-1])


def _kernel_term(weight: Tensor, gradients: Tensor) -> Term:
    """For the compiled kernel's gradients (records, *size, inputs, outputs)."""
    term = layer_terms.explicit_term(weight, gradients)
    shape = gradients.shape[1:]
    return term._replace(weighted_sum=lambda factors: term.weighted_sum(factors).view(shape).movedim((-1, -2), (0, 1)))
