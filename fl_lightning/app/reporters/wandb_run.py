"""The calls to Weights & Biases. Nothing that goes wrong there stops training, and it never prompts."""

import logging
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fl_lightning.app.config.schema import WandbSection
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
STAGING = "WANDB_DATA_DIR"

Tables = Mapping[str, tuple[Sequence[str], Sequence[Sequence[Any]]]]
"""The columns and the rows of each, by name."""


class WandbRun:
    """One run. It takes only plain data, and does not import torch, so it can work in another process."""

    def __init__(self) -> None:
        self._run: Any = None

    def start(self, section: WandbSection, folder: Path, config: Mapping[str, Any], watched: int | None) -> None:
        """`watched` is the process whose load W&B records. With None it learns nothing of this machine."""
        self._folder, self._run = folder, _started(section, folder, config, watched)

    def plot_against(self, step_metric: str) -> None:
        if self._run is not None:
            with tolerating_outage():
                self._run.define_metric("*", step_metric=step_metric)

    def log(
        self,
        metrics: Mapping[str, Any],
        pictures: Mapping[str, np.ndarray | str],
        tables: Tables,
        step: int | None = None,
        commit: bool = True,
    ) -> None:
        """A picture is an array, or a file's path."""
        if self._run is None:
            return
        import wandb

        with tolerating_outage(), self._staging():
            row = dict(metrics) | {name: wandb.Image(picture) for name, picture in pictures.items()}
            for name, (columns, rows) in tables.items():
                cells = [[wandb.Image(c) if isinstance(c, np.ndarray) else c for c in own] for own in rows]
                row[name] = wandb.Table(columns=list(columns), data=cells)
            self._run.log(row, step=step, commit=commit)

    def finish(self, summary: Mapping[str, Any], exit_code: int = 0) -> None:
        if self._run is None:
            return
        with tolerating_outage():
            self._run.summary.update(dict(summary))
        with tolerating_outage():
            self._run.finish(exit_code=exit_code)

    @contextmanager
    def _staging(self) -> Iterator[None]:
        """An offline run's tables wait in its own folder, so that they move, and are deleted, with it."""
        before = os.environ.get(STAGING)
        if self._run.offline:
            os.environ[STAGING] = str(self._folder.resolve() / "wandb")
        try:
            yield
        finally:
            os.environ.pop(STAGING, None)
            if before is not None:
                os.environ[STAGING] = before


def is_switched_off(section: WandbSection) -> bool:
    """As far as that is known without W&B's own settings, which take most of a second to import."""
    return (os.environ.get("WANDB_MODE") if section.mode == "auto" else section.mode) == "disabled"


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


def _started(section: WandbSection, folder: Path, config: Mapping[str, Any], watched: int | None) -> Any:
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
    if watched is None:
        # W&B would watch the machine, whose load follows the secret draws, and describe it and its git repository.
        settings.x_disable_stats = settings.x_disable_meta = settings.disable_git = True
    else:
        settings.x_stats_pid = watched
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
