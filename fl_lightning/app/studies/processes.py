"""The processes that a study's trials run in: how they start, and what share of the machine each one gets."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PRELOADED = [
    "fl_lightning.app.run.assembly",
    "fl_lightning.app.reporters.folder",
    "fl_lightning.callbacks",
    "matplotlib.backends.backend_agg",
    "opacus",
    "optuna",
    "sklearn.datasets",
    "wandb",
]
"""Imported once, by the process that trials are forked from. It saves each of them several seconds."""


@dataclass(frozen=True)
class Slot:
    """A place for one trial at a time."""

    threads: int
    environment: dict[str, str]

    def enter(self, log: Path) -> None:
        """Called in the trial's own process, whose output then goes to `log`."""
        threading.Thread(target=_stop_with_parent, daemon=True).start()
        os.environ.clear()
        os.environ.update(self.environment)
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)


def slots(accelerators: Iterable[str], jobs: int | None) -> list[Slot]:
    """By default one a GPU, if any of the trials' `accelerators` takes one, or else one a core."""
    import torch

    from fl_lightning.app.run.assembly import count_cores, uses_gpu

    gpus = torch.cuda.device_count() if any(map(uses_gpu, accelerators)) else 0
    count = jobs or gpus or count_cores()
    inherited = {name: value for name, value in os.environ.items() if name not in ("WANDB_RUN_ID", "WANDB_SERVICE")}
    return [
        Slot(max(count_cores() // count, 1), inherited | ({"CUDA_VISIBLE_DEVICES": _gpu(slot, gpus)} if gpus else {}))
        for slot in range(count)
    ]


def context() -> Any:
    found: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    found.set_forkserver_preload(PRELOADED)
    return found


def start_importing() -> None:
    """Lets the trials' imports load on another core, while this process does its own."""
    if context().get_start_method() == "forkserver":
        from multiprocessing import forkserver

        forkserver.ensure_running()


def _gpu(slot: int, gpus: int) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[slot % gpus] if visible else str(slot % gpus)


def _stop_with_parent() -> None:
    """A study that is killed cannot stop its trials, so each one watches for that, and stops as under SIGTERM."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
