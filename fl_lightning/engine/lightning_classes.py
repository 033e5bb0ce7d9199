"""Lightning installs the same classes twice, as `lightning.pytorch` and as `pytorch_lightning`. Both work here."""

import inspect
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning

MODULES = (lightning.pytorch.LightningModule, pytorch_lightning.LightningModule)
DATA_MODULES = (lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule)
PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")


if TYPE_CHECKING:
    EitherCallback = lightning.pytorch.Callback
else:

    class EitherCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that the Trainer of either package accepts."""


def has_own(instance: Any, hook: str) -> bool:
    """Whether a module, data module or callback has this hook in place of Lightning's default."""
    method = getattr(instance, hook, None)
    if method is None:
        return False
    home = getattr(inspect.unwrap(method), "__module__", None) or ""
    return not home.endswith((".core.hooks", ".core.module", ".core.datamodule", ".callbacks.callback")) or (
        not home.startswith(PACKAGES)
    )


def is_a(instance: Any, *class_names: str) -> bool:
    """`isinstance` for Lightning's classes, by name."""
    return any(kind.__name__ in class_names and kind.__module__.startswith(PACKAGES) for kind in type(instance).__mro__)
