"""The processes that a study's trials run in: how they start, and what share of the machine each one gets."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from fl_lightning.app.run.launch import count_cores
from fl_lightning.app.trials.trial import Trial


class Pool:
    """Processes that perform trials, each with its share of the machine. One that dies fails only its own trial.

    Args:
        jobs: Trials at once. By default one a GPU, if the trials take one, or else one a core.
    """

    def __init__(self, jobs: int | None) -> None:
        self.jobs = jobs
        self._alive: dict[int, tuple[Any, Any]] = {}
        """By slot, a process and the connection to it."""

    def size_for(self, trials: Sequence[Trial]) -> int:
        return self.jobs or _gpus_for(trials) or count_cores()

    def run(self, trials: Sequence[Trial], root: Path) -> Iterator[tuple[Trial, int | None]]:
        """Each trial as it ends, with the exit status of its process if that has ended too."""
        size, gpus = self.size_for(trials), _gpus_for(trials)
        waiting, free, busy = list(trials), list(range(size)), dict[int, Trial]()
        while waiting or busy:
            while waiting and free:
                slot = free.pop(0)
                busy[slot] = waiting.pop(0)
                if slot not in self._alive or not self._alive[slot][0].is_alive():
                    self._alive[slot] = _started(_environment(slot, gpus))
                self._alive[slot][1].send((busy[slot], root, max(count_cores() // size, 1)))
            signs = {sign: slot for slot in busy for sign in (self._alive[slot][0].sentinel, self._alive[slot][1])}
            for slot in {signs[sign] for sign in wait(list(signs))}:
                free.insert(0, slot)
                yield busy.pop(slot), self._status(slot)

    def close(self) -> None:
        """A trial that is under way stops as under Ctrl-C, and keeps its checkpoint."""
        for process, _ in self._alive.values():
            process.terminate()
        for process, _ in self._alive.values():
            process.join()
        self._alive.clear()

    def _status(self, slot: int) -> int | None:
        process, connection = self._alive[slot]
        with suppress(EOFError, OSError):
            if connection.poll():
                return connection.recv()
        process.join()
        del self._alive[slot]
        return process.exitcode


def context() -> Any:
    # Threads that spin while they wait are ten times as slow on a busy machine. Torch reads this at its import.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    found: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    found.set_forkserver_preload(["fl_lightning.app.trials.preloaded"])
    return found


def start_importing() -> None:
    """Lets the trials' imports load on another core, while this process does its own."""
    if context().get_start_method() == "forkserver":
        from multiprocessing import forkserver

        forkserver.ensure_running()


def _gpus_for(trials: Sequence[Trial]) -> int:
    import torch

    from fl_lightning.app.run.assembly import uses_gpu

    accelerators = (trial.config.get("fabric", {}).get("accelerator", "auto") for trial in trials)
    return torch.cuda.device_count() if any(map(uses_gpu, accelerators)) else 0


def _environment(slot: int, gpus: int) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in ("WANDB_RUN_ID", "WANDB_SERVICE")}
    if not gpus:
        return inherited
    visible = inherited.get("CUDA_VISIBLE_DEVICES")
    return inherited | {"CUDA_VISIBLE_DEVICES": visible.split(",")[slot % gpus] if visible else str(slot % gpus)}


def _started(environment: dict[str, str]) -> tuple[Any, Any]:
    ours, theirs = context().Pipe()
    process = context().Process(target=_serve, args=(theirs, environment))
    process.start()
    theirs.close()
    return process, ours


def _serve(connection: Any, environment: dict[str, str]) -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    while True:
        trial, root, threads = connection.recv()
        with trial.log(root).open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        trial.perform(root, trial.config.get("fabric", {}).get("threads") or threads)
        connection.send(None)


def _stop_with_parent() -> None:
    """A study that is killed cannot stop its trials, so each one watches for that, and stops as under SIGTERM."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
