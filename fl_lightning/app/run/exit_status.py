"""Runs a command as a process: its notices, its signals, and the status that it exits with."""

import gc
import importlib
import io
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from fl_lightning import progress
from fl_lightning.errors import RunError, UserError
from fl_lightning.text import brief


class Terminated(KeyboardInterrupt):
    """SIGTERM, which stops a run as Ctrl-C does."""


def is_first_process() -> bool:
    """Known from the launcher's environment, before any process group exists."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def exit_status_of(command: Callable[[], int | None]) -> int:
    """Returns 0, 2 for a user's mistake, 1 for a failed run, or 128 plus the signal that stopped it."""
    set_up_notices()
    previous = signal.signal(signal.SIGTERM, _terminate)
    unraisable, sys.unraisablehook = sys.unraisablehook, partial(_stop_again, sys.unraisablehook)
    try:
        with progress.shown_on(_progress_display()):
            return command() or 0
    except (UserError, RunError) as error:
        report_error(error)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as stop:
        return 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous)
        sys.unraisablehook = unraisable


def import_lightning() -> None:
    """Without the garbage collector, which would spend a quarter of the start on objects that live to the end."""
    if "lightning" not in sys.modules:
        gc.disable()
        importlib.import_module("lightning")
        importlib.import_module("pytorch_lightning")
        gc.freeze()
        gc.enable()


def report_error(error: Exception) -> None:
    distributed = sys.modules.get("torch.distributed")
    # Once the processes have met they refuse a run together, and one message is enough.
    if not (distributed and distributed.is_initialized() and distributed.get_rank() > 0):
        sys.stderr.write(_notice(f"error: {error}"))


def _terminate(number: int, frame: FrameType | None) -> None:
    raise Terminated


def _stop_again(report: Callable[[Any], Any], lost: Any) -> None:
    """Python drops an exception that is raised in a finalizer, and with it a stop that happened to arrive there."""
    if issubclass(lost.exc_type, KeyboardInterrupt):
        number = signal.SIGTERM if issubclass(lost.exc_type, Terminated) else signal.SIGINT
        threading.Timer(0.05, signal.raise_signal, [number]).start()
    else:
        report(lost)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(_notice(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()))


def _notice(message: str) -> str:
    """Further lines are indented, so that a name with a line break cannot pass for a notice of its own."""
    return brief(message).replace("\n", "\n  ") + "\n"


def set_up_notices() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("fl_lightning")
    logger.handlers, logger.propagate = [_Notices()], False
    logger.setLevel(logging.INFO if is_first_process() else logging.ERROR)
    warnings.formatwarning = lambda message, *_, **__: _notice(f"warning: {message}")


def _progress_display() -> progress.Display:
    if not (sys.stderr.isatty() and is_first_process()):
        return progress.Lines()
    from fl_lightning.app.reporters.bars import display_for_terminal

    return display_for_terminal()
