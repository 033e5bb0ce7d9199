"""Sends a run to Weights & Biases. Nothing that goes wrong there stops training, and it never prompts."""

import logging
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fl_lightning.app.config.schema import Config, WandbSection
from fl_lightning.app.reports import plots
from fl_lightning.app.run.folder import RunFolder
from fl_lightning.app.run.summary import summarize
from fl_lightning.engine.api.reporting import Outcome, Reporter, RoundReport
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
STAGING = "WANDB_DATA_DIR"


def resolve_mode(section: WandbSection) -> str:
    mode = (os.environ.get("WANDB_MODE") or _own_settings().mode) if section.mode == "auto" else section.mode
    if mode in ("offline", "dryrun", "disabled"):
        return mode
    if _logged_in():
        return "online"
    if section.mode == "online":
        raise UserError("wandb.mode is online, but you are not logged in; run `wandb login`, or set wandb.mode=offline")
    return "offline"


def _own_settings() -> Any:
    """What `wandb offline`, `wandb init` and the environment have set."""
    import wandb

    settings = wandb.Settings(silent=True)
    with tolerating_outage():
        if folder := os.environ.get("WANDB_CONFIG_DIR"):
            settings.settings_system = str(Path(folder, "settings").expanduser())
        settings.update_from_system_settings()
        settings.update_from_env_vars(dict(os.environ))
    return settings


def _logged_in() -> bool:
    import wandb

    with tolerating_outage():
        return bool(os.environ.get("WANDB_API_KEY")) or wandb.login(prompt=False, verify=False)
    return False


@contextmanager
def tolerating_outage() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("W&B failed, and the run goes on without it: %s", " ".join(str(error).split())[:300])


def start_run(section: WandbSection, folder: Path, config: Mapping[str, Any]) -> Any:
    """The W&B run that belongs to a folder, offline if the server does not answer, or None."""
    mode = resolve_mode(section)
    if mode == "disabled":
        return None
    import wandb

    id_file = folder / "wandb" / "run_id"
    # An id in the environment is that of the caller's run, if one is open.
    given_id = os.environ.get("WANDB_RUN_ID") if wandb.run is None else None
    run_id = given_id or (id_file.exists() and id_file.read_text()) or secrets.token_hex(4)
    own, has_default_project = _own_settings(), section.project == WandbSection().project
    settings = wandb.Settings(
        silent=True, console="off", save_code=False, init_timeout=TIMEOUT_SECONDS, finish_timeout=4 * TIMEOUT_SECONDS
    )
    attempt: Any
    for attempt in dict.fromkeys([mode, "offline"]):
        try:
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(run_id)
            return wandb.init(
                # W&B's service still holds the id of the attempt that failed.
                id=run_id if attempt == mode else secrets.token_hex(4),
                dir=folder.resolve(),
                mode=attempt,
                project=(has_default_project and own.project) or section.project,
                entity=section.entity,
                group=section.group,
                name=section.name or own.run_name or folder.resolve().name,
                config=dict(config),
                resume="allow" if attempt == "online" else None,
                reinit="create_new",
                settings=settings,
            )
        except Exception as error:
            log.warning("W&B could not start %s, and the run goes on: %s", attempt, " ".join(str(error).split())[:300])
    return None


@contextmanager
def _staging_in(folder: Path, run: Any) -> Iterator[None]:
    """An offline run's tables wait in its own folder, so that they move, and are deleted, with it."""
    before = os.environ.get(STAGING)
    if run.offline:
        os.environ[STAGING] = str(folder.resolve() / "wandb")
    try:
        yield
    finally:
        os.environ.pop(STAGING, None)
        if before is not None:
            os.environ[STAGING] = before


def log_audit(config: Config, root: Path, header: Sequence[str], table: list[list[str]], lines: Sequence[str]) -> None:
    if (run := start_run(config.wandb, root, config.as_dict())) is not None:
        import wandb

        with tolerating_outage(), _staging_in(root, run):
            run.log({"audit": wandb.Table(columns=list(header), data=table)})
            run.summary["verdict"] = lines
            run.finish()


class WandbReporter(Reporter):
    """Logs each round at that step. It must follow the folder's reporter, whose plots it sends."""

    def __init__(self, folder: RunFolder, config: Config, *, private_data: bool) -> None:
        self.folder, self.config = folder, config
        self.sends_images = config.report.images and (config.wandb.upload_private_images or not private_data)
        self.run: Any = None
        self.withheld = False

    def on_start(self, outcome: Outcome) -> None:
        self.run = start_run(self.config.wandb, self.folder.path, self.config.as_dict())
        if self.run is not None:
            with tolerating_outage():
                self.run.define_metric("*", step_metric="round")

    def on_round(self, report: RoundReport) -> None:
        if self.run is None:
            return
        import wandb

        with tolerating_outage(), _staging_in(self.folder.path, self.run):
            row = dict(report.metrics)
            if self.sends_images:
                row |= {name: wandb.Image(picture) for name, picture in report.pictures.items()}
                for name, table in report.tables.items():
                    cells = [[wandb.Image(c) if isinstance(c, np.ndarray) else c for c in own] for own in table.rows]
                    row[name] = wandb.Table(columns=list(table.columns), data=cells)
            elif report.pictures and self.config.report.images and not self.withheld:
                self.withheld = True
                log.info(
                    "Your images stay in %s. wandb.upload_private_images=true sends them to W&B.", self.folder.media
                )
            # The last round stays open for the plots.
            self.run.log(row, step=report.round, commit=report.round < self.config.federation.rounds)

    def on_end(self, outcome: Outcome, finished: bool) -> None:
        if self.run is None:
            return
        import wandb

        with tolerating_outage():
            paths = [path for name in plots.NAMES if finished and (path := self.folder.media / f"{name}.png").exists()]
            pictures = {f"plots/{path.stem}": wandb.Image(str(path.resolve())) for path in paths}
            if pictures:
                self.run.log(pictures | {"round": len(outcome.history)}, step=len(outcome.history), commit=True)
            self.run.summary.update(summarize(outcome, finished))
        with tolerating_outage():
            self.run.finish(exit_code=0 if finished else 1)
