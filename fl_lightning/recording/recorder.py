"""Writes a recording from any training loop."""

import logging
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from fl_lightning.errors import UserError
from fl_lightning.recording import format as files
from fl_lightning.recording.format import Entry, State

log = logging.getLogger(__name__)

Weights = Mapping[str, Any] | Sequence[Any]
"""A state dict of tensors or arrays, or a list of them in the state dict's order."""


class Recorder:
    """Keeps what each client was sent and what it sent back, for `fl-lightning examine`.

    Several processes may write to one folder at once. A recording holds all that the updates leak: keep it as you keep
    the training data.

    Args:
        folder: A new folder, or a recording to add to.

    Example:
        before = copy.deepcopy(module.state_dict())
        Trainer(max_epochs=1).fit(module, train_loader)
        Recorder("recording").add(round=1, client="st-mary", before=before, after=module.state_dict())
    """

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()

    @classmethod
    def of_run(cls, folder: str | PathLike[str], run: object) -> Self:
        """The recorder of one of a framework's runs. The first has the folder, and any other a folder inside it."""
        first, name = cls(folder), re.sub(r"[^\w-]", "_", f"run-{run}")
        is_used, marker = (first.folder / files.MANIFEST).exists(), first.folder / files.RUN
        if not is_used and not marker.exists():
            files.write_run(first.folder, name)
        if marker.exists() and marker.read_bytes() == name.encode():
            return first
        if not (first.folder / name).exists():
            log.warning("%s holds another run, so this one is recorded in %s.", first.folder, first.folder / name)
        return cls(first.folder / name)

    def add(
        self,
        *,
        round: int,
        client: str | int,
        before: Weights,
        after: Weights | None = None,
        difference: Weights | None = None,
        examples: int | None = None,
        steps: int | None = None,
        lr: float | None = None,
        remarks: Sequence[str] = (),
    ) -> None:
        """Records one client's round. For `examples`, `steps` and `lr`, `examine` falls back on its config and data.

        Args:
            round: The round's number.
            client: The client's name or number.
            before: The weights that it was sent. `state_dict()` alone is no copy, and changes as the model trains.
            after: The weights that it sent back.
            difference: In place of `after`, where it sent `after - before`.
            examples: The size of its training set.
            steps: Its optimizer steps in this round.
            lr: Its learning rate.
            remarks: Sentences for the closing table of `examine`.
        """
        sent = after if difference is None else difference
        if sent is None or (after is not None and difference is not None):
            raise UserError("give exactly one of after and difference")
        if after is not None and _same_memory(before, after):
            raise UserError(
                "before and after are the same tensors, so the update would be zero; take"
                " copy.deepcopy(model.state_dict()) before training"
            )
        received = copied(before)
        entry = Entry(
            round=operator.index(round),
            client=str(client.item() if isinstance(client, torch.Tensor) else client),
            broadcast=files.digest_of(received),
            holds="weights" if difference is None else "difference",
            examples=None if examples is None else int(examples),
            steps=None if steps is None else int(steps),
            lr=None if lr is None else float(lr),
            remarks=list(remarks) or None,
        )
        self.write(entry, received, copied(sent))

    def write(self, entry: Entry, received: State, sent: State, *, overwrite: bool = False) -> None:
        """Stores the broadcast if it is new, and then the update, so that no update is ever without its broadcast."""
        for name, tensor in sent.items():
            if name not in received or (tensor.shape != received[name].shape and tensor.numel() > 1):
                expected = tuple(received[name].shape) if name in received else "no such tensor"
                raise UserError(f"the update's '{name}' has the shape {tuple(tensor.shape)}, and before has {expected}")
        self._open()
        path = files.update_path(self.folder, entry.round, entry.client)
        if path.exists() and not overwrite and not _holds(path, entry, sent):
            raise UserError(
                f"{self.folder} already has another update of client {entry.client} in round {entry.round}, which is"
                " never overwritten; record each training in a folder of its own"
            )
        if not (broadcast := files.broadcast_path(self.folder, entry.broadcast)).exists():
            files.write_state(broadcast, received)
        files.write_update(path, entry, sent)

    def keep_only(self, round: int, clients: Iterable[str]) -> None:
        """Drops the round's other updates. A round that is played again after a stop may draw other clients."""
        kept = {files.update_path(self.folder, round, client) for client in clients}
        for path in set(files.round_path(self.folder, round).glob("*.safetensors")) - kept:
            files.receipt_path(path).unlink(missing_ok=True)
            path.unlink(missing_ok=True)

    def _open(self) -> None:
        if (self.folder / files.MANIFEST).exists():
            files.check_manifest(self.folder)
        else:
            files.write_manifest(self.folder)


def copied(weights: Weights) -> State:
    """The tensors on the CPU, sharing no memory. Those of a list are named 0, 1 and so on."""
    if isinstance(weights, torch.nn.Module):
        raise UserError(f"give the state dict of the {type(weights).__name__}, not the module itself")
    state = {str(name): _tensor(value) for name, value in _named(weights).items() if _is_numeric(value)}
    if not state:
        raise UserError("the weights hold no tensors; give a state dict, or a list of arrays")
    return state


@contextmanager
def never_failing() -> Iterator[None]:
    """Inside a framework, a failure to record must not stop the user's training."""
    try:
        yield
    except Exception as error:
        log.warning("fl-lightning could not record this update, and training goes on: %s", error)


def _named(weights: Weights) -> Mapping[Any, Any]:
    return weights if isinstance(weights, Mapping) else dict(enumerate(weights))


def _is_numeric(value: Any) -> bool:
    """A state dict may also hold a module's extra state, which can be anything."""
    return isinstance(value, torch.Tensor | np.ndarray | np.generic | int | float)


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True).contiguous()
    return torch.from_numpy(np.array(value, order="C"))


def _same_memory(before: Weights, after: Weights) -> bool:
    def address(value: Any) -> int:
        return value.data_ptr() if isinstance(value, torch.Tensor) else value.ctypes.data

    if isinstance(before, torch.nn.Module) or isinstance(after, torch.nn.Module):
        return False
    old, new = _named(before), _named(after)
    arrays = [name for name in new if all(isinstance(side.get(name), torch.Tensor | np.ndarray) for side in (old, new))]
    return bool(arrays) and all(address(old[name]) == address(new[name]) for name in arrays)


def _holds(path: Path, entry: Entry, sent: State) -> bool:
    """Whether the file holds this very update, as when a site repeats a round after a crash."""
    stored = Entry.from_json(files.read_header(path)["entry"])
    return stored.broadcast == entry.broadcast and files.digest_of(files.read_state(path)) == files.digest_of(sent)
