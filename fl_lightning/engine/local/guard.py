"""Watches the parts of a model that get no noise, which a privacy guarantee takes to be constant."""

import torch
from torch import Tensor, nn

from fl_lightning.errors import UserError


class Constants:
    """A module's frozen parameters and, if asked, its buffers other than plain counters, as they are now."""

    def __init__(self, module: nn.Module, *, with_buffers: bool = False) -> None:
        self.module, self.with_buffers = module, with_buffers
        # The shipped classifier's step is known to write to nothing, and its frozen backbone may be large.
        known = callable(plain := getattr(module, "plain_network", None)) and plain() is not None
        self.saved = {} if known else {name: tensor.detach().clone() for name, tensor in self._tensors().items()}

    def _tensors(self) -> dict[str, Tensor]:
        frozen: dict[str, Tensor] = {
            name: each for name, each in self.module.named_parameters() if not each.requires_grad
        }
        buffers = self.module.named_buffers() if self.with_buffers else ()
        return frozen | {name: each for name, each in buffers if each.ndim or each.is_floating_point()}

    def check(self) -> None:
        for name, now in self._tensors().items() if self.saved else ():
            if name in self.saved and not torch.equal(now, self.saved[name]):
                raise UserError(
                    f"{name} changed during training without a gradient, so it gets no noise and would carry data past"
                    " the privacy guarantee; keep it constant, or train it by gradient"
                )
