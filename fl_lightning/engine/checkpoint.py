"""The checkpoint file. Reading one never runs code."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fl_lightning.errors import UserError
from fl_lightning.files import replacing

FORMAT_VERSION = 1
NUMPY_SCALARS: list[Any] = [
    np.float64(0).__reduce__()[0],
    np.dtype,
    *(type(np.dtype(code)) for code in "?bBhHiIlLqQefd"),
]
"""Earlier releases stored NumPy's numbers as a callback logged them."""


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    # The history is long, and was made plain as it was logged.
    plain = {name: part if name == "history" else _plain(part) for name, part in state.items()}
    with replacing(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **plain}, file)


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            # torch.load does not verify checksums, and would hand back damaged weights.
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum does not match")
        with torch.serialization.safe_globals(NUMPY_SCALARS):
            state = _plain(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        raise UserError(f"the checkpoint {path} holds more than tensors and plain values, and is not loaded") from error
    except (OSError, RuntimeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"the checkpoint {path} is corrupt or unreadable: {error}") from error
    if not isinstance(state, dict) or "format_version" not in state:
        raise UserError(f"{path} is not an fl-lightning checkpoint")
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"the checkpoint {path} has format version {state['format_version']}, newer than this release's"
            f" {FORMAT_VERSION}; upgrade fl-lightning"
        )
    return state


def _plain(state: Any) -> Any:
    if type(state) is dict:
        return {_plain(key): _plain(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_plain, state))
    return state.item() if isinstance(state, np.generic) else state
