"""Takes a batch of any form apart and puts it together: tuples, lists, mappings, dataclasses and packed sequences."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

Key = int | str


def parts_of(node: Any) -> dict[Key, Any] | None:
    """A container's entries by position or name. None for a leaf; a list of texts is one."""
    if isinstance(node, Tensor) or is_texts(node):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def leaves_of(node: Any) -> list[Any]:
    """A batch's tensors and plain values, in order."""
    parts = parts_of(node)
    return [node] if parts is None else [leaf for part in parts.values() for leaf in leaves_of(part)]


def map_leaves(node: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """A batch of the same form and classes, with each leaf changed."""
    parts = None if is_leaf is not None and is_leaf(node) else parts_of(node)
    if parts is None:
        return change(node)
    return _rebuilt(node, {key: map_leaves(part, change, is_leaf) for key, part in parts.items()})


def with_leaves(node: Any, leaves: Iterable[Any]) -> Any:
    """A batch of the same form that holds these leaves, in the order of `leaves_of`."""
    remaining = iter(leaves)
    return map_leaves(node, lambda _: next(remaining))


def form_of(node: Any, *, with_values: bool = True) -> Any:
    """All about a batch but its tensors' values. Batches of one form can be stacked.

    Without `with_values`, batches that differ only in their texts and other plain values have one form too.
    """
    parts = parts_of(node)
    if parts is not None:
        return type(node), tuple((key, form_of(part, with_values=with_values)) for key, part in parts.items())
    if isinstance(node, Tensor):
        return node.shape, node.dtype, node.layout
    if not with_values:
        return type(node)
    if is_texts(node):
        return tuple(node)
    return node if isinstance(node, str | int | float | None) else id(node)


def is_texts(node: Any) -> bool:
    return isinstance(node, list | tuple) and len(node) > 0 and all(isinstance(item, str) for item in node)


def _rebuilt(node: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(node, list | tuple):
        return type(node)(*parts.values()) if hasattr(node, "_fields") else type(node)(parts.values())
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return type(node)(parts)  # type: ignore[call-arg]
    # A copy keeps whatever else the class holds, such as a tokenizer's encodings.
    rebuilt = copy.copy(node)
    for key, part in parts.items():
        if isinstance(node, Mapping):
            rebuilt[key] = part
        else:
            object.__setattr__(rebuilt, key, part)
    return rebuilt
