"""Looks into batches of any shape: bare tensors, tuples, lists and dicts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

LABEL_KEYS = ("label", "labels", "target", "targets", "y")


def tensors_of(batch: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]


def size_of(batch: Any) -> int:
    return len(inputs_of(batch))


def inputs_of(batch: Any) -> Tensor:
    """The model's input: the first tensor with the most dimensions, floats before integers."""
    return max(tensors_of(batch), key=lambda tensor: (tensor.is_floating_point() and tensor.ndim > 1, tensor.ndim))


def labels_of(batch: Any) -> Tensor | None:
    """The labels: a dict's entry with a usual name, or else the first other tensor."""
    if isinstance(batch, Mapping):
        for key in LABEL_KEYS:
            if isinstance(batch.get(key), Tensor):
                return batch[key]
    inputs = inputs_of(batch)
    return next((tensor for tensor in tensors_of(batch) if tensor is not inputs), None)


def map_inputs(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    inputs = inputs_of(batch)
    return tree_map(lambda leaf: change(leaf) if leaf is inputs else leaf, batch)


def placed(batch: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """The batch on the model's device, with its floats in the model's dtype."""
    return tree_map_only(Tensor, lambda t: t.to(device, dtype if t.is_floating_point() else None), batch)


def select(batch: Any, positions: Tensor) -> Any:
    """Some examples of a batch. A list of strings, one an example, is cut along with the tensors."""
    size = size_of(batch)

    def cut(leaf: Any) -> Any:
        if _is_texts(leaf) and len(leaf) == size:
            return [leaf[position] for position in positions.tolist()]
        return leaf[positions] if isinstance(leaf, Tensor) and leaf.shape[:1] == (size,) else leaf

    return tree_map(cut, batch, is_leaf=_is_texts)


def concatenate(batches: Sequence[Any]) -> Any:
    def join(*leaves: Any) -> Any:
        if _is_texts(leaves[0]):
            return [text for leaf in leaves for text in leaf]
        return torch.cat(leaves) if isinstance(leaves[0], Tensor) and leaves[0].ndim else leaves[0]

    return tree_map(join, *batches, is_leaf=_is_texts)


def _is_texts(node: Any) -> bool:
    return isinstance(node, list | tuple) and len(node) > 0 and all(isinstance(item, str) for item in node)
