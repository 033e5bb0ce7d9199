"""Sees what a network's layers really get, after whatever the training step does to its batch."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fl_lightning.engine.data import batches
from fl_lightning.engine.data.capture import Capture, CapturedRecords
from fl_lightning.engine.data.records import Records

EARLY_LAYERS = 4
"""The main input's first layer is looked for among so many. A frozen backbone's later inputs would fill the memory."""

Pass = Literal["batch", "records"] | None
"""Whose forward pass is running: the module's own over a batch, DP-SGD's over some records, or none that trains."""


class LayerInput(NamedTuple):
    """A layer with weights, and what it gets in a step."""

    name: str
    inputs: Tensor

    @staticmethod
    def first(module: nn.Module, step: Callable[[], Any], inputs: Tensor) -> "LayerInput | None":
        """Runs the step, and gives the first layer that these inputs reach. None: it calls no layer."""
        with ExitStack() as hooks, torch.enable_grad():
            watch = LayerWatch(module, Capture(0), lambda: "batch", hooks)
            watch.expect(inputs, torch.zeros(0))
            step()
        name = _first_layer_of(watch.calls, inputs)
        return next((call for call in watch.calls if call.name == name), None)


def _weighted_layers(module: nn.Module) -> dict[int, str]:
    """The names of the innermost layers that have weights, by each layer's id."""
    return {
        id(layer): name
        for name, layer in module.named_modules()
        if next(layer.parameters(), None) is not None and set(dict(layer.named_children())) <= {"parametrizations"}
    }


def _first_layer_of(calls: Sequence[LayerInput], inputs: Tensor) -> str | None:
    """The layer that a batch's main input reaches first. One for some other input, such as an age, may run before."""
    early = list(dict.fromkeys(call.name for call in calls))[:EARLY_LAYERS]
    calls = [call for call in calls if call.name in early]
    alike = [call for call in calls if call.inputs.ndim == inputs.ndim or call.inputs.numel() == inputs.numel()]
    return next((call.name for call in alike or calls), None)


@dataclass
class _Expected:
    batch: Any
    positions: Tensor
    version: int
    """Tells whether the step has changed the inputs in place."""


class LayerWatch:
    """Gives a `Capture` the inputs of the first layer, and the rows that embeddings look up.

    The hook is a global one and does no arithmetic. DP-SGD chooses its route by the module's hooks and by a recording
    of the step, and neither may change.

    Args:
        module: The one that trains.
        capture: Gets what is seen.
        running: Says which pass is running.
        cleanup: Removes the hook.
        by_record: Whether DP-SGD's passes train, and the module's own is only for what it logs.
    """

    def __init__(
        self,
        module: nn.Module,
        capture: Capture,
        running: Callable[[], Pass],
        cleanup: ExitStack,
        *,
        by_record: bool = False,
    ) -> None:
        self.capture, self.by_record = capture, by_record
        self.calls: list[LayerInput] = []
        self._expected: list[_Expected] = []
        self._lookups: list[LayerInput] = []
        self._has_own_pass = False
        self._names, self._running = _weighted_layers(module), running
        capture.lookups = {}
        if not _watches:
            cleanup.enter_context(register_module_forward_pre_hook(_tell_watches))
        _watches.append(self)
        cleanup.callback(_watches.remove, self)

    def see(self, layer: nn.Module, arguments: tuple) -> None:
        if id(layer) not in self._names or not self._expected or not arguments:
            return
        if isinstance(arguments[0], Tensor) and (kind := self._running()) and not _is_recording():
            with torch._C.DisableTorchFunction():
                self._note(layer, self._names[id(layer)], arguments[0], kind)

    def _note(self, layer: nn.Module, name: str, inputs: Tensor, kind: Pass) -> None:
        self._has_own_pass |= kind == "batch"
        if kind == "batch" and isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            self._lookups.append(LayerInput(name, inputs))
        is_early = len({name, *(call.name for call in self.calls)}) <= EARLY_LAYERS
        is_data = not inputs.requires_grad and inputs.layout is torch.strided
        if (kind == "records") == self.by_record and is_early and is_data:
            self.calls.append(LayerInput(name, torch.func.debug_unwrap(inputs)))

    def expect(self, batch: Any, positions: Tensor) -> None:
        """A step on these records may follow."""
        if self.calls:
            self._keep_first_layer()
        if batches.tensors_of(batch):
            self._expected.append(_Expected(batch, positions, batches.inputs_of(batch)._version))

    def following(self, records: Records, positions: Tensor) -> Records:
        """The same records, which tell of each batch that DP-SGD makes of them."""
        return CapturedRecords(**vars(records), capture=self.capture, positions=positions, expect=self.expect)

    def end_batch(self) -> None:
        if not self._expected:
            return
        self._keep_first_layer()
        if not self._has_own_pass:
            self.capture.lookups = None
        for name, rows in self._lookups:
            self.capture.look_up(name, rows)
        self._lookups, self._has_own_pass = [], False

    def _keep_first_layer(self) -> None:
        calls, expected, self.calls, self._expected = self.calls, self._expected, [], []
        name = _first_layer_of(calls, batches.inputs_of(expected[-1].batch))
        for got in (call.inputs for call in calls if call.name == name and call.inputs.ndim and call.inputs.numel()):
            if (source := _source_of(got, expected)) is None:
                continue
            got = got.reshape(len(got), -1)
            self.capture.step_changes_inputs |= not _is_unchanged(got, expected)
            self.capture.first_layer.add(_with_inputs(source.batch, got), source.positions)


_watches: list[LayerWatch] = []


def _tell_watches(layer: nn.Module, arguments: tuple) -> None:
    """The one hook of all turns. A new one for each would pass for a change that outdates the step's recording."""
    if not torch.compiler.is_compiling():
        for watch in _watches:
            watch.see(layer, arguments)


def _is_unchanged(got: Tensor, expected: Sequence[_Expected]) -> bool:
    """Whether these rows are the last batch's inputs, or each those of one of the records that were collated alone."""
    given = [(batches.inputs_of(one.batch), one.version) for one in expected]
    intact = [inputs.to_dense().flatten().to(got) for inputs, version in given if inputs._version == version]
    if intact and torch.equal(got.flatten(), intact[-1]):
        return True
    return all(any(torch.equal(row, inputs) for inputs in intact) for row in got)


def _is_recording() -> bool:
    """A step is recorded on zeros, which are nobody's inputs."""
    return any(hasattr(mode, "tape") for mode in torch.overrides._get_current_function_mode_stack())


def _with_inputs(batch: Any, inputs: Tensor) -> Any:
    return batches.map_inputs(batch, lambda _: inputs)


def _source_of(got: Tensor, expected: Sequence[_Expected]) -> _Expected | None:
    """The last batch, or the last so many records where DP-SGD collates each alone and runs them side by side."""
    if batches.inputs_of(expected[-1].batch).shape[:1] == got.shape[:1]:
        return expected[-1]
    singles = expected[-len(got) :]
    parts = [one.batch for one in singles]
    if [len(one.positions) for one in singles] != [1] * len(got) or not batches.can_concatenate(parts):
        return None
    joined = _Expected(batches.concatenate(parts), torch.cat([one.positions for one in singles]), 0)
    return joined if batches.size_of(joined.batch) == len(got) else None
