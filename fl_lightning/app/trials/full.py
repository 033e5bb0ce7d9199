"""A trial that is a whole run of `train`, with its folder. Its process ends with it."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_lightning.app.config.files import leaves, load_layers, merged, read_yaml
from fl_lightning.app.config.schema import Config
from fl_lightning.app.run.exit_status import exit_status_of
from fl_lightning.app.run.folder import RunFolder
from fl_lightning.app.run.train import CHANGEABLE_ON_RESUME, changed_keys, resume, run
from fl_lightning.app.trials.inputs import check_stamp, write_stamp
from fl_lightning.app.trials.trial import DIVERGED, Result
from fl_lightning.errors import UserError
from fl_lightning.upgrade.configs import former_defaults, kept_settings

log = logging.getLogger(__name__)

INCIDENTAL = (*CHANGEABLE_ON_RESUME, "federation.engine", "output_dir")


@dataclass(frozen=True)
class FullTrial:
    """A brief one draws no plots and no page, and sends W&B no tables: its study's page is the one that is read."""

    name: str
    config: Mapping[str, Any]
    is_brief: bool = False

    def log(self, root: Path) -> Path:
        return root / f"{self.name}.log"

    def perform(self, root: Path, threads: int) -> None:
        folder, wandb = RunFolder(root / self.name), self.config.get("wandb") or {}
        group = wandb.get("group") or os.environ.get("WANDB_RUN_GROUP") or root.name
        placement = ["fabric.devices=1", "fabric.num_nodes=1", f"fabric.threads={threads}", f"wandb.group={group}"]
        if (uploads := wandb.get("upload_private_metrics")) is not None:
            placement.append(f"wandb.upload_private_metrics={uploads}")  # Also for a trial that is resumed.
        kind: Any = {"is_trial": True, "is_brief": self.is_brief}
        if folder.config.exists():
            sys.exit(exit_status_of(lambda: resume(str(folder.path), [], placement, **kind)))
        write_stamp(root / f"{self.name}.inputs", self.config)
        layers = [self.config, *load_layers([], [f"output_dir={folder.path}", *placement])]
        sys.exit(exit_status_of(lambda: run(Config.from_dict(merged(layers)), folder, **kind)))

    def stored(self, root: Path) -> Result | None:
        """A folder that holds another experiment is refused."""
        folder = RunFolder(root / self.name)
        if not folder.config.exists():
            return None
        self._check_same_experiment(folder)
        check_stamp(root / f"{self.name}.inputs", self.config, folder.path)
        summary = folder.read_summary() if folder.summary.exists() else {}
        if not summary.get("finished"):
            return None
        if summary.get("global/loss", 0) is None:
            return Result(folder=folder, failure=DIVERGED)
        return Result(folder=folder, summary=summary)

    def _check_same_experiment(self, folder: RunFolder) -> None:
        stored = read_yaml(folder.config)
        saved, wanted = (Config.from_dict(merged([kept_settings(stored), config])) for config in (stored, self.config))
        asked, defaults = dict(leaves(wanted.as_dict())), dict(leaves(Config.from_dict({}).as_dict()))
        inherited = [key for key in former_defaults(stored) if asked.get(key) == defaults.get(key)]
        if key := _difference(saved, wanted, inherited):
            raise UserError(f"{folder.path} was run with another {key}; choose another output_dir")
        if any(key.endswith(".client") for key in inherited):
            log.warning("%s attacks client 0 alone; in a new output_dir, other sites are attacked too.", folder.path)


def check_recordings(trials: Sequence[FullTrial]) -> None:
    recordings = [trial.config["record"] for trial in trials if trial.config.get("record")]
    if len(set(recordings)) < len(recordings):
        raise UserError("several trials would record into one folder; set record=null, or sweep it too")


def _difference(saved: Config, wanted: Config, inherited: Sequence[str]) -> str | None:
    """The first key that makes these two other experiments. A run settles some keys itself, and saves them so."""
    settled = [*INCIDENTAL, *inherited]
    if wanted.data.partition == "auto" and saved.data.partition in ("iid", "natural"):
        settled.append("data.partition")
    by_data = saved.model.name == "unet" or (saved.model.name == "linear" and saved.data.name == "table")
    if wanted.model.name == "cnn" and by_data:
        settled.append("model.name")
    if saved.data.partition == "natural" or saved.data.class_path:
        settled.append("federation.clients")
    for key in changed_keys(saved, wanted):
        if key == "federation.rounds" or not (key.startswith(tuple(settled)) or key.endswith(".lpips_weights")):
            return key
    return None
