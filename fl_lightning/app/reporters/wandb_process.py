"""Keeps a W&B run in a process of its own, so that training waits neither for W&B's start nor for its pictures."""

import logging
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fl_lightning.app.reporters.wandb_run import WandbRun, tolerating_outage
from fl_lightning.app.run.exit_status import set_up_notices
from fl_lightning.app.run.launch import count_cores

log = logging.getLogger(__name__)


def pays_off() -> bool:
    """Where W&B is loaded already, there is little to save, and the caller may have a run open."""
    return "wandb" not in sys.modules and count_cores() > 1


class WandbProcess:
    """Has the methods of `WandbRun`. All but `finish` return at once."""

    def __init__(self) -> None:
        # Not by `multiprocessing`, which would run the user's script a second time.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *sys.argv[1:]],
            stdin=subprocess.PIPE,
            env={"WANDB_PROGRAM": _program(), **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C must leave it to record that the run has stopped.
        )
        self._writer, self._is_lost = ThreadPoolExecutor(1), False

    def __getattr__(self, method: str) -> Callable[..., None]:
        return partial(self._send, method)

    def finish(self, summary: Mapping[str, Any], exit_code: int = 0) -> None:
        self._send("finish", summary, exit_code)
        self._writer.shutdown()
        self._process.communicate()

    def _send(self, method: str, *arguments: Any) -> None:
        """A thread does the writing: a full pipe then holds up no round, and Ctrl-C cuts no message in half."""
        with tolerating_outage():
            self._writer.submit(self._write, pickle.dumps((method, arguments)))

    def _write(self, message: bytes) -> None:
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(message)
            self._process.stdin.flush()
        except OSError:
            if not self._is_lost:
                log.warning("W&B's process has ended, and the run goes on without it.")
            self._is_lost = True


def _program() -> str:
    """What W&B would call this process. It reads the arguments from the other one, which is given the same."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return f"-m {spec.name}" if spec else sys.argv[0]


def _serve() -> None:
    """Makes the calls that arrive, until the run finishes. If its process is gone before that, it has failed."""
    set_up_notices()
    # A scheduler sends this to every process of a job. The training one still has its last round to report.
    signal.signal(signal.SIGTERM, lambda *_: None)
    run, method = WandbRun(), None
    while method != "finish":
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            method, arguments = "finish", ({}, 1)
        with tolerating_outage():
            getattr(run, method)(*arguments)


if __name__ == "__main__":
    _serve()
