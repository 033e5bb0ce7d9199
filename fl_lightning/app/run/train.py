"""The `train` command: from a config to a run folder."""

import logging
import math
import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from fl_lightning.app.config.files import leaves, load_layers, merged
from fl_lightning.app.config.schema import Config
from fl_lightning.app.reporters.folder import FolderReporter
from fl_lightning.app.reporters.terminal import TerminalReporter
from fl_lightning.app.reporters.wandb_run import resolve_mode
from fl_lightning.app.reporters.weights_and_biases import WandbReporter
from fl_lightning.app.run import assembly
from fl_lightning.app.run.exit_status import is_first_process
from fl_lightning.app.run.fingerprint import check_same_data, fingerprint_of
from fl_lightning.app.run.folder import RunFolder, default_path, locked
from fl_lightning.app.run.input_shape import check_input_shape
from fl_lightning.app.run.launch import check_launcher
from fl_lightning.app.search.held_out import held_out_sets
from fl_lightning.engine.checkpoint import load_checkpoint
from fl_lightning.engine.data.covering import record_budget, stored_budget
from fl_lightning.engine.data.federated import FederatedData
from fl_lightning.engine.round.composition import Composition
from fl_lightning.errors import RunError, UserError
from fl_lightning.files import write_file
from fl_lightning.tasks import Task
from fl_lightning.text import say

log = logging.getLogger(__name__)

CHANGEABLE_ON_RESUME = (
    "federation.rounds",
    "federation.eval_every",
    "federation.checkpoint_every",
    "fabric.accelerator",
    "fabric.devices",
    "fabric.num_nodes",
    "fabric.threads",
    "data.root",
    "data.download",
    "data.cache",
    "data.encoding",
    "model.feature_cache",
    "wandb.",
    "audit.",
    "report.",
    "examine.",
)


def train(configs: Sequence[str], overrides: Sequence[str]) -> None:
    config = Config.from_dict(merged(load_layers(configs, overrides)))
    folder = RunFolder(Path(config.output_dir).expanduser()) if config.output_dir else None
    if folder and is_first_process():
        folder.check_unused()
    run(config, folder, name=Path(configs[-1]).stem if configs else "run")


def resume(
    path: str, configs: Sequence[str], overrides: Sequence[str], *, is_trial: bool = False, is_brief: bool = False
) -> None:
    folder = RunFolder.existing(path)
    saved = folder.read_config()
    config = Config.from_dict(merged([saved, *load_layers(configs, overrides)]))
    for key, before in changed_keys(Config.from_dict(merged([saved])), config).items():
        if not key.startswith(CHANGEABLE_ON_RESUME):
            raise UserError(
                f"{key} cannot change when a run is resumed (it was {before!r}); start a new run with --config on the"
                " folder's config.yaml"
            )
    if not folder.checkpoint.exists() and folder.read_history():
        raise UserError(f"{path} cannot be resumed: it has no {folder.checkpoint.name}")
    run(config, folder, resuming=True, is_trial=is_trial, is_brief=is_brief)


def changed_keys(saved: Config, wanted: Config) -> dict[str, Any]:
    """The keys that differ, with their saved values."""
    before, after = dict(leaves(saved.as_dict())), dict(leaves(wanted.as_dict()))
    return {key: before.get(key) for key in after | before if before.get(key) != after.get(key)}


def run(
    config: Config,
    folder: RunFolder | None,
    *,
    name: str = "run",
    resuming: bool = False,
    is_trial: bool = False,
    is_brief: bool = False,
) -> None:
    """Checks everything first, so that a refused run leaves nothing behind. A trial may score poorly."""
    with ExitStack() as stack:
        if folder and resuming and is_first_process():
            stack.enter_context(locked(folder.path))
        assembly.check_names(config)
        Composition(config.build_callbacks())
        if is_first_process() and config.wandb.mode == "online":
            resolve_mode(config.wandb)  # It refuses a user who is not logged in.
        fabric = assembly.build_fabric(config.fabric)
        check_launcher(getattr(fabric.strategy, "num_processes", 1), config.fabric.num_nodes)
        data = assembly.build_data(config)
        fingerprint = fingerprint_of(data)
        if folder and resuming:
            check_same_data(folder, fingerprint, config.data.class_path or config.data.root)
        checkpoint = folder.checkpoint if folder and resuming and folder.checkpoint.exists() else None
        # The processes must agree on the noisy statistics, so they start before those are drawn.
        fabric.launch()
        so_far = stored_budget(load_checkpoint(checkpoint)) if checkpoint else None
        module = assembly.build_module(config, data, fabric.device, so_far)
        check_input_shape(config, module, data)
        # What would be refused at the start only voids the guarantee of a run that is under way.
        uncovered = data.decided_by_training if resuming else None
        if uncovered:
            data.decided_by_training = None
        loop = assembly.build_federation(config, fabric).prepare(module, data, resume=checkpoint)
        for statement in loop.setup.ledger.statements():
            if uncovered:
                loop.setup.ledger.void(statement.callback, f"training examples decided the reading: {uncovered}")
            elif data.miscounted and statement.unit == "patient":
                loop.setup.ledger.void(statement.callback, data.miscounted)
        config.federation = replace(config.federation, engine=cast(Any, loop.engine))
        if not fabric.is_global_zero:
            loop.run((), None)
            return

        folder = folder or RunFolder(default_path(name))
        if not resuming:
            stack.enter_context(locked(folder.path))
            folder.check_unused()
        write_file(folder.fingerprint, f"{fingerprint}\n".encode())
        if config.record is not None:
            record_budget(data.budget, Path(config.record).expanduser())
        reporters = [
            FolderReporter(folder, config, loop, draws=not is_brief),
            WandbReporter(folder, config, data, sends_tables=not is_brief),
            TerminalReporter(config.federation.rounds),
        ]
        clients = f"{len(data.clients)} client{'s' * (len(data.clients) != 1)}"
        log.info("Training %s with the %s engine, into %s", clients, loop.engine, folder.path)
        try:
            outcome = loop.run(reporters, folder.checkpoint)
        except KeyboardInterrupt:
            log.info("Stopped. Go on with: --resume %s", shlex.quote(str(folder.path)))
            raise
        say(f"Results are in {folder.path}")
        for finding in outcome.findings:
            if finding.alarm:
                raise RunError(finding.text)
        if not math.isfinite(outcome.metrics.get("global/loss", 0)):
            raise RunError("the global model's test loss is not finite; lower federation.server_lr or client.lr")
        if not is_trial:
            _check_learnt_without_text(config, data, loop.evaluator.task, outcome.metrics)


def _check_learnt_without_text(
    config: Config, data: FederatedData, task: Task | None, metrics: Mapping[str, Any]
) -> None:
    """Beside other features, a text may be a remark or all that matters. Only the score tells which."""
    test = held_out_sets(config, data, task).get("global") if data.unread_text else None
    if test is not None and not test.beats_constant(metrics):
        name = data.unread_text[0]
        raise RunError(
            f"the model is no better than a constant answer, and it did not read the free text in the column '{name}';"
            f" set data.columns.text='{name}' to learn from it, or list it in data.ignore to train without it"
        )
