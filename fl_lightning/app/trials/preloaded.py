"""Imported once, by the process that trials are forked from. It saves each of them several seconds."""

import gc
import importlib
from contextlib import suppress

from fl_lightning.app.config.schema import shipped_callbacks

MODULES = (
    "fl_lightning.app.trials.full",
    "fl_lightning.app.trials.quick",
    "matplotlib.backends.backend_agg",
    "opacus",
    "optuna",
    "wandb",
)

gc.disable()
with suppress(ImportError):  # The trial that needs the module reports that.
    shipped_callbacks()
    for name in MODULES:
        importlib.import_module(name)
# A collection in a trial would otherwise walk all of this, and so copy its memory, at half a second a time.
gc.freeze()
gc.enable()
