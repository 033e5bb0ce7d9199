"""Watches a forward pass for embedding lookups and matrix products, whatever class of layer makes them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

PRODUCTS: dict[Any, tuple[int, int]] = {
    F.linear: (0, 1),
    F.multi_head_attention_forward: (0, 5),
    torch.addmm: (1, 2),
    **dict.fromkeys((torch.mm, torch.matmul, Tensor.matmul, Tensor.__matmul__), (0, 1)),
}
"""Where each function has its inputs and its weight among its arguments."""
CONVOLUTIONS = (torch.conv1d, torch.conv2d)
RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class Lookup(NamedTuple):
    """Rows of an embedding are about to be read."""

    weight: str
    rows: Tensor
    table: Tensor
    padding: int | None


class Product(NamedTuple):
    """Inputs are about to be multiplied by a weight.

    Args:
        weight: The parameter's name.
        outputs_first: Whether it is stored as (outputs, inputs), as in `nn.Linear` but not in GPT-2's `Conv1D`.
        inputs: With the features last.
        apply: The same product for other rows. None where the function does more, as a whole attention does.
    """

    weight: str
    outputs_first: bool
    inputs: Tensor
    apply: Callable[[Tensor], Tensor] | None


class ReachedError(Exception):
    """Ends a pass early, and carries what it was run for."""


class Watch(TorchFunctionMode):
    """While it is entered, it tells two functions what a module's parameters are used for.

    Either may return a result, which then takes the place of the real one.
    """

    def __init__(
        self,
        module: nn.Module,
        on_lookup: Callable[[Lookup], Tensor | None],
        on_product: Callable[[Product], Tensor | None],
    ) -> None:
        super().__init__()
        self.on_lookup, self.on_product = on_lookup, on_product
        # By address, since a product may take a transposed view of its weight.
        self.names = {_address(tensor): name for name, tensor in module.named_parameters() if tensor.ndim >= 2}

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, result = kwargs or {}, None
        if func is F.embedding:
            result = self._lookup(args[0], args[1], kwargs.get("padding_idx"))
        elif func is Tensor.__getitem__ and _are_row_numbers(args[1]) and self._is_table(args[0]):
            result = self._lookup(args[1], args[0], None)
        elif func is torch.sort and len(args) == 1:
            kwargs["stable"] = True  # Packing sorts texts by length, and those of one length must keep their order.
        elif func in RECURRENT:
            self._recurrence(args)
        elif func in CONVOLUTIONS and len(args) > 1:
            self._convolution(*args[:2])
        elif func in PRODUCTS and len(args) > PRODUCTS[func][1]:
            result = self._product(func, args, kwargs)
        return func(*args, **kwargs) if result is None else result

    def _is_table(self, tensor: Tensor) -> bool:
        return tensor.ndim == 2 and _address(tensor) in self.names

    def _lookup(self, rows: Tensor, table: Tensor, padding: int | None) -> Tensor | None:
        if rows.numel() and rows.max() >= len(table):
            raise IndexError("past the embedding's last row")  # On a GPU the lookup itself would end the process.
        name = self.names.get(_address(table))
        return None if name is None else self.on_lookup(Lookup(name, rows, table, padding))

    def _recurrence(self, args: tuple) -> None:
        """Only the first weight gets the inputs. A packed batch has its sizes before the state and the weights."""
        weights = args[2] if isinstance(args[3], bool) else args[3]
        if (name := self.names.get(_address(weights[0]))) is not None:
            self.on_product(Product(name, True, args[0], None))

    def _convolution(self, inputs: Tensor, weight: Tensor) -> None:
        """Each place in a kernel is a linear layer of its own, on the rows of the tokens that pass under it."""
        if (name := self.names.get(_address(weight))) is None or inputs.ndim != weight.ndim:
            return
        if (rows := as_rows(inputs)).shape[-1] == as_rows(weight).shape[-1]:
            self.on_product(Product(name, True, rows, None))

    def _product(self, func: Any, args: tuple, kwargs: dict) -> Tensor | None:
        place, weight = PRODUCTS[func][0], args[PRODUCTS[func][1]]
        if weight is None or weight.ndim != 2 or (name := self.names.get(_address(weight))) is None:
            return None
        is_attention = func is F.multi_head_attention_forward

        def apply(rows: Tensor) -> Tensor:
            return func(*args[:place], rows, *args[place + 1 :], **kwargs)

        outputs_first = (func is F.linear or is_attention) == weight.is_contiguous()
        return self.on_product(Product(name, outputs_first, args[place], None if is_attention else apply))


def as_rows(tensor: Tensor) -> Tensor:
    """A weight, or a convolution's inputs, with a token's features last. A 2-D convolution has them as its width."""
    return tensor.mT if tensor.ndim == 3 else tensor


def _are_row_numbers(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.long, torch.int)


def _address(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()
