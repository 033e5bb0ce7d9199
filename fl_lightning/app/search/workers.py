"""Makes a search's runs, several at once, and keeps each one's result so that none is made twice."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Self

import torch

from fl_lightning.app.run.folder import json_bytes
from fl_lightning.app.search.runs import Job, Run, Watcher, perform
from fl_lightning.app.studies import processes
from fl_lightning.app.studies.inputs import inputs_digest
from fl_lightning.errors import UserError
from fl_lightning.files import write_file

INCIDENTAL = ("fabric", "wandb", "report", "audit", "examine", "output_dir", "record")
"""The sections that change no result, so that a search can go on after they have changed."""


class Workers:
    """Processes that stay for the whole search, and so read the data once. One that dies fails only its own run.

    Args:
        folder: Holds a JSON file for each run, and the processes' output.
        config: The study's config, for its devices and its files.
        jobs: Runs at once.
    """

    def __init__(self, folder: Path, config: dict[str, Any], jobs: int | None) -> None:
        self.folder, self.fabric = folder, config["fabric"]
        self.slots = processes.slots([self.fabric["accelerator"]], jobs)
        self.alive: dict[int, tuple[Any, Any]] = {}
        folder.mkdir(exist_ok=True)
        stamp, digest = folder / "inputs", inputs_digest(config)
        if stamp.exists() and stamp.read_text() != digest:
            raise UserError(f"your data or code has changed since {folder} was run; choose another output_dir")
        write_file(stamp, digest.encode())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process, _ in self.alive.values():
            process.terminate()
        for process, _ in self.alive.values():
            process.join()
        self.alive.clear()

    def job(self, config: dict[str, Any], *rest: Any) -> Job:
        """The job for a whole config. The other arguments are `Job`'s."""
        kept = {name: section for name, section in config.items() if name not in INCIDENTAL}
        return Job(kept | {"fabric": {"precision": self.fabric["precision"]}}, *rest)

    def is_done(self, job: Job) -> bool:
        return self._file(job).exists()

    def every_run(self) -> list[Run]:
        """All that were ever made in this folder, also under earlier requirements."""
        return [_stored(path) for path in sorted(self.folder.glob("*.json"))]

    def run(self, jobs: Sequence[Job], watchers: Sequence[Watcher | None] = ()) -> list[Run]:
        runs = {job.name: _stored(self._file(job)) for job in jobs if self.is_done(job)}
        watcher_of = {job.name: watcher for job, watcher in zip(jobs, watchers, strict=False)}
        waiting = list({job.name: job for job in jobs if job.name not in runs}.values())
        free = list(range(len(self.slots)))
        busy: dict[Any, tuple[Job, int]] = {}
        while waiting or busy:
            while waiting and free:
                job, slot = waiting.pop(0), free.pop(0)
                connection = self._connection(slot)
                connection.send((job, watcher_of.get(job.name)))
                busy[connection] = job, slot
            for connection in wait(list(busy)):
                job, slot = busy.pop(connection)
                runs[job.name] = self._received(job, slot)
                free.insert(0, slot)
        return [runs[job.name] for job in jobs]

    def _file(self, job: Job) -> Path:
        return self.folder / f"{job.name}.json"

    def _connection(self, slot: int) -> Any:
        if slot not in self.alive:
            context = processes.context()
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self.slots[slot], self.folder, self.fabric))
            process.start()
            theirs.close()
            self.alive[slot] = process, ours
        return self.alive[slot][1]

    def _received(self, job: Job, slot: int) -> Run:
        """A run whose process died is not stored, and is tried again when the search is resumed."""
        process, connection = self.alive[slot]
        try:
            run = connection.recv()
        except (EOFError, OSError):
            del self.alive[slot]
            process.join()
            return Run(failure=f"its process was stopped (status {process.exitcode}); see {self.folder / 'log.txt'}")
        write_file(self._file(job), json_bytes({"job": asdict(job), "run": asdict(run)}))
        return _stored(self._file(job))


def _stored(path: Path) -> Run:
    return Run(**json.loads(path.read_bytes())["run"])


def _serve(connection: Any, slot: processes.Slot, folder: Path, fabric: dict[str, Any]) -> None:
    slot.enter(folder / "log.txt")
    torch.set_num_threads(fabric["threads"] or slot.threads)
    while True:
        job, watcher = connection.recv()
        connection.send(perform(job, watcher, accelerator=fabric["accelerator"]))
