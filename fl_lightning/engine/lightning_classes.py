"""Lightning installs the same classes twice, as `lightning.pytorch` and as `pytorch_lightning`. Both work here."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import lightning.pytorch
import pytorch_lightning

MODULES = (lightning.pytorch.LightningModule, pytorch_lightning.LightningModule)
DATA_MODULES = (lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule)
PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")
DEFAULT_HOOKS = (".core.hooks", ".core.module", ".core.datamodule", ".callbacks.callback")

Hook = TypeVar("Hook", bound=Callable)


if TYPE_CHECKING:
    EitherCallback = lightning.pytorch.Callback
else:

    class EitherCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that the Trainer of either package accepts."""


def only_under_a_trainer(hook: Hook) -> Hook:
    """Marks a shipped module's hook whose work a federation does by itself, and so does not run."""
    vars(hook)["only_under_a_trainer"] = True
    return hook


def has_own(instance: Any, hook: str) -> bool:
    """Whether a module, data module or callback has this hook in place of Lightning's default."""
    method = getattr(instance, hook, None)
    if method is None or getattr(method, "only_under_a_trainer", False):
        return False
    function = inspect.unwrap(method)
    home = getattr(function, "__module__", None) or ""
    # What `LightningDataModule.from_datasets` makes is defined in Lightning too, but inside a function.
    made_for_it = "<locals>" in getattr(function, "__qualname__", "")
    return made_for_it or not (home.startswith(PACKAGES) and home.endswith(DEFAULT_HOOKS))


def package_of(instance: Any) -> Any:
    """The one of the two whose Trainer takes this module or data module."""
    return pytorch_lightning if isinstance(instance, MODULES[1] | DATA_MODULES[1]) else lightning.pytorch


def is_a(instance: Any, *class_names: str) -> bool:
    """`isinstance` for Lightning's classes, by name."""
    return any(kind.__name__ in class_names and kind.__module__.startswith(PACKAGES) for kind in type(instance).__mro__)
