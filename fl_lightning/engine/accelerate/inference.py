"""A module's outputs from a recording, which runs its convolutions channels-last and by the compiled kernels."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from fl_lightning.engine.accelerate.tracing.recordings import Recordings
from fl_lightning.engine.accelerate.tracing.replay import Replay
from fl_lightning.engine.accelerate.tracing.step import trained_parameters
from fl_lightning.engine.accelerate.tracing.tape import Untraceable
from fl_lightning.engine.data.batches import tensors_of
from fl_lightning.engine.data.structure import form_of
from fl_lightning.engine.gradients.sample_gradients import STEP_ERRORS

FEWEST_VALUES = 2**13
"""For a smaller batch, a recording costs more than it saves."""
TOLERANCE = 1e-3


class ReplayedInference:
    """Stands for `predict(batch)` on a module that is in evaluation mode, and calls it wherever it cannot.

    Args:
        module: What `predict` runs.
        predict: Gives a batch's outputs.
    """

    def __init__(self, module: nn.Module, predict: Callable[[Any], Any]) -> None:
        self.module, self.predict, self._recordings = module, predict, Recordings(module)
        self._may_gain = any(isinstance(layer, nn.Conv2d) for layer in module.modules())
        self._is_proven = False

    def start_pass(self) -> Callable[[Any], Any]:
        """Between passes anything may have changed in the module. Within one, only `predict` runs."""
        return partial(self._outputs, cache(self._state)) if self._may_gain else self.predict

    def _state(self) -> list[Tensor]:
        """Once a pass, and not at all in one whose batches are too small."""
        self._recordings.forget_if_outdated()
        return [own[None] for own in (*trained_parameters(self.module), *self.module.buffers())]

    def _outputs(self, state_of_pass: Callable[[], list[Tensor]], batch: Any) -> Any:
        tensors = tensors_of(batch)
        if self._may_gain and any(own.ndim == 4 and own.is_cpu and own.numel() >= FEWEST_VALUES for own in tensors):
            state = state_of_pass()
            try:
                replay = self._recordings.kept(form_of(batch, with_values=False), lambda: self._record(batch))
                return self._proven(replay([own[None] for own in tensors], state)[0][0], batch)
            except (Untraceable, *STEP_ERRORS):
                self._may_gain = False  # If the fault is the module's, its own call raises it as the user knows it.
        return self.predict(batch)

    def _record(self, batch: Any) -> Replay:
        buffers = list(self.module.buffers())
        return self._recordings.trace_without_trainer(torch.no_grad()(self.predict), batch, buffers).replay

    def _proven(self, outputs: Tensor, batch: Any) -> Tensor:
        if not self._is_proven:
            expected = self.predict(batch)
            if not (outputs - expected).norm() <= max(TOLERANCE, 4 * torch.finfo(expected.dtype).eps) * expected.norm():
                raise Untraceable("its recording gives other outputs")
        self._is_proven = True
        return outputs
