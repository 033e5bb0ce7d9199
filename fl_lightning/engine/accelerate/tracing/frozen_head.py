"""A frozen output layer over a large vocabulary and its cross-entropy as one call, which never holds all the logits.

With adapters, the logits and their gradients would be most of a step's memory. A block of words at a time is enough:
the softmax's sum is kept running (Milakov and Gimelshein 2018), and so is the gradient at the layer's input.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.engine.accelerate.tracing.layouts import count, for_each
from fl_lightning.engine.accelerate.tracing.rules import RESHAPES, arguments_of
from fl_lightning.engine.accelerate.tracing.tape import Call, Symbol, Tape

FEWEST_WORDS, WORDS_AT_ONCE = 4096, 2048
VIEWS = RESHAPES | {"__getitem__", "transpose", "permute"}
PLAIN_OPTIONS = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0}


def with_frozen_heads(tape: Tape) -> Tape:
    """The same step. It is for training only, since the gradient is worked out along with the loss."""
    readers, changed = tape.readers(), dict[Call, Call | None]()
    for layer in filter(_is_a_frozen_head, tape.calls):
        chain = _way_to_the_loss(layer, readers)
        if chain and (rows := _rows_in_the_loss(layer.results[0], chain[:-1])) is not None:
            arguments, loss = arguments_of(layer), chain[-1]
            tensors = arguments["input"], arguments["weight"], arguments["bias"], loss.args[1]
            options = {name: loss.kwargs[name] for name in ("ignore_index", "reduction")} | {"rows": rows}
            changed |= dict.fromkeys([layer, *chain])
            changed[loss] = Call(head_and_loss, tensors, options, loss.results, loss.with_gradient)
    calls = (changed.get(call, call) for call in tape.calls)
    return replace(tape, calls=[call for call in calls if call is not None])


def head_and_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *, rows: Tensor, ignore_index: int, reduction: str
) -> Tensor:
    """For copies of the layer's input and of the targets. `rows` says which of a copy's inputs each target is for."""
    copies = count(x, target)
    x = for_each(x, copies).reshape(copies, -1, x.shape[-1]).index_select(1, rows.to(x.device))
    counts = for_each(target != ignore_index, copies)
    words = target.where(counts, 0).flatten()
    losses = _HeadAndLoss.apply(x.flatten(0, 1), weight[0], None if bias is None else bias[0], words)
    losses = losses.view(counts.shape).where(counts, 0)
    if reduction == "none":
        return losses
    totals = losses.flatten(1).sum(1)
    return totals if reduction == "sum" else totals / counts.flatten(1).sum(1)


class _HeadAndLoss(torch.autograd.Function):
    """A row's loss is logsumexp(logits) - logits[word], and its gradient is softmax(logits) @ weight - weight[word]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, words: Tensor) -> Tensor:
        of_words = weight.index_select(0, words)
        largest, chosen = x.new_full((len(x), 1), torch.finfo(x.dtype).min), x.new_zeros(len(x), 1)
        total, expected = torch.zeros_like(largest), torch.zeros_like(x)
        for start in range(0, len(weight), WORDS_AT_ONCE):
            block = slice(start, start + WORDS_AT_ONCE)
            logits = F.linear(x, weight[block], None if bias is None else bias[block])
            places = words[:, None] - start
            chosen = logits.gather(1, places.clamp(0, logits.shape[1] - 1)).where(places >= 0, chosen)
            # The sums so far are relative to the largest logit so far, so that no exponential overflows.
            earlier, largest = largest, largest.maximum(logits.amax(1, keepdim=True))
            shrinking, odds = (earlier - largest).exp_(), logits.sub_(largest).exp_()
            total.mul_(shrinking).add_(odds.sum(1, keepdim=True))
            expected.mul_(shrinking).addmm_(odds, weight[block])
        ctx.save_for_backward(expected.div_(total).sub_(of_words))
        return (largest - chosen + total.log()).squeeze(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * gradient[:, None], None, None, None


def _is_a_frozen_head(call: Call) -> bool:
    if call.function is not F.linear or not call.with_gradient:
        return False
    x, weight, bias = (arguments_of(call)[name] for name in ("input", "weight", "bias"))
    is_frozen = weight.fixed and (bias is None or (bias.fixed and bias.shape == weight.shape[:1]))
    is_exact = x.dtype == weight.dtype == call.results[0].dtype and x.dtype in (torch.float32, torch.float64)
    is_large = len(weight.shape) == 2 and weight.shape[0] >= FEWEST_WORDS and call.results[0].shape.numel() < 2**31
    return is_frozen and is_exact and is_large


def _way_to_the_loss(layer: Call, readers: dict[Symbol, list[Call | None]]) -> list[Call]:
    """The views that follow the layer and then a plain cross-entropy, if nothing else reads what passes between."""
    logits, chain = layer.results[0], []
    while len(following := readers.get(logits, [])) == 1 and (call := following[0]) is not None:
        if not (call.args and call.args[0] is logits and call.with_gradient):
            break
        chain.append(call)
        if call.function is F.cross_entropy:
            is_plain = all(call.kwargs[name] == value for name, value in PLAIN_OPTIONS.items())
            return chain if is_plain and call.args[1].dtype == torch.long and len(logits.shape) > 1 else []
        is_view = getattr(call.function, "__name__", "") in VIEWS and len(call.reads) == 1
        if not is_view or call.results[0].dtype != logits.dtype:
            break
        logits = call.results[0]
    return []


def _rows_in_the_loss(logits: Symbol, views: list[Call]) -> Tensor | None:
    """Follows each logit's number through the views. None unless each target meets all of one row, in its order."""
    words = logits.shape[-1]
    numbers = torch.arange(logits.shape.numel(), dtype=torch.int32, device="cpu").view(logits.shape)
    for view in views:
        numbers = view.function(numbers, *view.args[1:], **view.kwargs)
    if numbers.shape[1] != words:
        return None
    numbers = numbers.movedim(1, -1).reshape(-1, words)
    rows = numbers[:, 0] // words
    return rows if torch.equal(numbers, rows[:, None] * words + torch.arange(words).to(rows)) else None
