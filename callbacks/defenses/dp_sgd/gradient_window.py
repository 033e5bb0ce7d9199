"""The span from the noisy gradient to the optimizer's step, in which others may change it but must read no data."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fl_lightning import UserError
from fl_lightning.callbacks.defenses.dp_sgd.fused_adam import fused_where_possible
from fl_lightning.toolkit.gradients import patched
from fl_lightning.toolkit.modules import ModuleGuard, has_own

DATA_HOOKS = ("on_train_batch_start", "on_before_backward", "on_train_batch_end")
GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")


class GradientWindow:
    """While it is open the module has its first attributes, and must not be run.

    Args:
        module: What is trained.
        guard: Its guard.
        key: The callback's key, for messages.
    """

    def __init__(self, module: nn.Module, guard: ModuleGuard, key: str) -> None:
        self.module, self.guard, self.key = module, guard, key
        self.holds_noisy_gradient = self.skips_own_pass = False
        self._layers = {id(layer) for layer in module.modules()}
        self._opened: ExitStack | None = None

    @property
    def is_open(self) -> bool:
        return self._opened is not None

    def open(self) -> None:
        bookkeeping = self.guard.undo_and_tell()
        self._opened = ExitStack()
        self._opened.callback(bookkeeping.redo)
        # A hook for all modules leaves no trace in this one, which other callbacks may copy or pickle.
        self._opened.enter_context(nn.modules.module.register_module_forward_pre_hook(self._refuse_forward))

    def close(self) -> None:
        if self._opened is not None:
            self._opened.close()
        self._opened = None

    @contextmanager
    def watching(self, trainer: Any, callbacks: list[Any]) -> Iterator[None]:
        """Keeps watch for the length of a client's training."""
        suspects = [other for other in callbacks if any(has_own(other, hook) for hook in DATA_HOOKS)]
        optimizer = trainer.optimizers[0]
        patches: list[tuple[Any, str, Callable]] = [(optimizer, "step", self._guarded_step(optimizer))]
        for other, hook in itertools.product(suspects, GRADIENT_HOOKS):
            if has_own(other, hook):
                patches.append((other, hook, self._keeping_gradients(other, getattr(other, hook))))
        if trainer.world_size == 1 and hasattr(trainer, "fit_loop"):
            # The batch's own gradient would only be thrown away. DDP, though, waits for every backward pass.
            patches.append((trainer.precision_plugin, "backward", lambda *_, **__: None))
            patches.append((trainer.strategy, "training_step", self._unless_skipped(trainer.strategy.training_step)))
        with patched(patches):
            try:
                yield
            finally:
                self.close()

    def _unless_skipped(self, training_step: Callable) -> Callable:
        return lambda *arguments, **options: None if self.skips_own_pass else training_step(*arguments, **options)

    def _guarded_step(self, optimizer: Optimizer) -> Callable:
        step = optimizer.step

        @functools.wraps(step)
        def guarded(closure: Callable[[], Any] | None = None, **options: Any) -> None:
            # Run here, so that no optimizer gets to read the loss, which has no noise.
            if closure is not None:
                with torch.enable_grad():
                    closure()
            if not self.holds_noisy_gradient:
                raise UserError(f"{self.key}: the optimizer was stepped by hand, without a noisy gradient; remove that")
            self.guard.check_parameters(trained_too=True)
            with fused_where_possible(optimizer):
                step(**options)
            self.holds_noisy_gradient = False
            self.guard.accept_step()
            self.guard.advance_spectral_norms()
            self.close()

        return guarded

    def _keeping_gradients(self, callback: Any, hook: Callable) -> Callable:
        def checked(*arguments: Any, **options: Any) -> None:
            before = self._gradients()
            hook(*arguments, **options)
            if not torch.equal(before, self._gradients()):
                raise UserError(
                    f"{type(callback).__name__} is handed the batch or its loss and also changes gradients, which would"
                    f" go round {self.key}'s clip and noise. Put its term into training_step's loss, or keep it to"
                    " hooks that get no data"
                )

        return checked

    def _gradients(self) -> Tensor:
        parts = [p.grad.to_dense().flatten() for p in self.module.parameters() if p.grad is not None]
        return torch.cat([part.nan_to_num() for part in parts]) if parts else torch.zeros(0)

    def _refuse_forward(self, layer: nn.Module, inputs: Any) -> None:
        runs_on_data = inputs and isinstance(inputs[0], Tensor) and not isinstance(inputs[0], nn.Parameter)
        if id(layer) in self._layers and runs_on_data and torch.is_grad_enabled():
            raise UserError(
                f"{self.key}: the model was run again between the backward pass and the optimizer's step, where its"
                " gradient would get no clip and no noise. Put that term into training_step's loss"
            )
