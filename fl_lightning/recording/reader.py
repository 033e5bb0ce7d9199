"""Reads a recording: its index at once, and its tensors one update at a time."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Self

from safetensors import SafetensorError

from fl_lightning.errors import UserError
from fl_lightning.recording import format as files
from fl_lightning.recording.format import Entry, State
from fl_lightning.recording.state_files import load_state

log = logging.getLogger(__name__)

UNREADABLE = (OSError, KeyError, ValueError, SafetensorError)
PAIR = "0"
"""In place of a broadcast's digest, for two files that were saved by hand."""


@dataclass(frozen=True)
class Update:
    """One client's round. `before` and `sent` read its tensors, and the sources name them in a message."""

    entry: Entry
    before: Callable[[], State]
    sent: Callable[[], State]
    before_source: str
    source: str


@dataclass(frozen=True)
class Recording:
    """The updates of a recording, in the order of their rounds and clients."""

    updates: Sequence[Update]

    @classmethod
    def open(cls, folder: str | PathLike[str]) -> Self:
        """Checks that every file is whole. A last round that is not is skipped, with a notice."""
        folder = Path(folder).expanduser()
        files.check_manifest(folder)
        numbered = [path for path in folder.iterdir() if re.fullmatch(r"round_\d+", path.name) and path.is_dir()]
        numbered.sort(key=lambda path: int(path.name.removeprefix("round_")))
        rounds: list[list[Update]] = []
        for path in numbered:
            updates, damage = _read_round(folder, path)
            if path is not numbered[-1]:
                if damage:
                    raise UserError(f"the recording is damaged: {damage}")
                rounds.append(updates)
            elif torn := damage or _unfinished(path, updates, rounds):
                log.warning("the last round of %s, %s, is torn and is skipped: %s.", folder, path.name, torn)
            else:
                rounds.append(updates)
        if not any(rounds):
            raise UserError(f"the recording {folder} holds no whole round")
        return cls([update for updates in rounds for update in updates])

    @classmethod
    def of_pair(cls, before: str | PathLike[str], after: str | PathLike[str]) -> Self:
        """One update, from two saved models."""
        entry = Entry(round=1, client="0", broadcast=PAIR)
        load_before, load_after = (partial(load_state, Path(path).expanduser()) for path in (before, after))
        return cls([Update(entry, load_before, load_after, str(before), str(after))])

    @property
    def clients(self) -> list[str]:
        return sorted({update.entry.client for update in self.updates}, key=natural_order)

    @property
    def is_ours(self) -> bool:
        """Whether one of our own runs wrote it. Its clients' numbers and examples are then its config's."""
        return all(update.entry.defences is not None for update in self.updates)


def natural_order(name: str) -> list[tuple[int, str]]:
    """Sorts site-2 before site-10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)]


def _read_round(folder: Path, path: Path) -> tuple[list[Update], str | None]:
    """The round's updates, or what is wrong with it."""
    updates = []
    for file in path.glob("client_*.safetensors"):
        reading = file
        try:
            entry = Entry.from_json(files.read_header(file)["entry"])
            reading = files.broadcast_path(folder, entry.broadcast)
            files.read_header(reading)
        except UNREADABLE as error:
            return [], f"cannot read {reading} ({' '.join(str(error).split())[:200]})"
        updates.append(Update(entry, partial(_read, reading), partial(_read, file), str(reading), str(file)))
    return sorted(updates, key=lambda update: natural_order(update.entry.client)), None


def _read(path: Path) -> State:
    try:
        return files.read_state(path)
    except UNREADABLE as error:
        raise UserError(f"cannot read {path}: {error}") from error


def _unfinished(path: Path, updates: Sequence[Update], earlier: Sequence[Sequence[Update]]) -> str | None:
    """Why the last round seems to have been cut short."""
    for leftover in path.glob(f"*{files.PARTIAL}"):
        if not path.joinpath(leftover.stem).with_suffix("").exists():
            return f"{leftover.name} was never finished"
    if not updates:
        return "it is empty"
    if (cohort := updates[0].entry.cohort) is not None:
        return f"it has {len(updates)} of {cohort} updates" if len(updates) < cohort else None
    cohorts = {frozenset(update.entry.client for update in before) for before in earlier}
    present = {update.entry.client for update in updates}
    if len(cohorts) == 1 and present < (usual := next(iter(cohorts))):
        return f"client {min(usual - present)} is in every other round, and not in this one"
    return None
