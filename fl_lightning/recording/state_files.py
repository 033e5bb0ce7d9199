"""Reads a model's weights from the files that users save. Nothing in such a file is ever run."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from fl_lightning.errors import UserError
from fl_lightning.files import check_unpacked_size
from fl_lightning.recording.format import State, read_state
from fl_lightning.recording.recorder import copied

WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "weights")
"""Where Lightning, NVFlare, our own checkpoints and most scripts put the weights in a larger file."""
UNREADABLE = (OSError, EOFError, ValueError, TypeError, LookupError, RuntimeError, zipfile.BadZipFile, SafetensorError)


class _Inert:
    """Stands in for any class or function that a checkpoint names beside its tensors."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _InertDict:
    """Likewise for a mapping, which torch fills only if it is a plain one."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def load_state(path: Path) -> State:
    """From a state dict, a checkpoint that holds one, a safetensors file, or an `.npz` of named or listed arrays."""
    try:
        content = _load(path)
    except pickle.UnpicklingError as error:
        causes = "it is damaged, or holds code, which is never run"
        if not zipfile.is_zipfile(path):
            causes += ", or has the format from before torch 1.6, which the newest torch cannot read safely"
        raise UserError(f"cannot read {path}: {causes}. Save model.state_dict() alone, with torch.save") from error
    except UNREADABLE as error:
        raise UserError(f"cannot read {path}: {' '.join(str(error).split())[:200] or 'it is cut short'}") from error
    while isinstance(content, Mapping) and (inner := _wrapped(content)) is not None:
        content = inner
    values = content.values() if isinstance(content, Mapping) else content if isinstance(content, list | tuple) else ()
    if not any(isinstance(value, torch.Tensor | np.ndarray) for value in values):
        raise UserError(f"{path} holds no state dict; save one with torch.save(model.state_dict(), path)")
    return copied(content)


def _load(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
    if path.suffix.lower() == ".safetensors":
        return read_state(path)
    if path.suffix.lower() == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            listed = [f"arr_{position}" for position in range(len(arrays))]
            return [arrays[name] for name in listed] if set(listed) == set(arrays) else dict(arrays)
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    stand_ins: list[Any] = [(_InertDict if name.lower().endswith("dict") else _Inert, name) for name in foreign]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


def _wrapped(content: Mapping[str, Any]) -> Any:
    return next((content[key] for key in WRAPPERS if isinstance(content.get(key), Mapping | list)), None)
