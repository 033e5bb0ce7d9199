import os
from pathlib import Path

import numpy as np
import wandb

from fl_lightning.app.config.schema import Config, WandbSection
from fl_lightning.app.reporters import wandb_run, weights_and_biases
from fl_lightning.app.reporters.wandb_process import WandbProcess
from helpers import wandb_config, wandb_history, wandb_records


def test_wandb_offline_decides_although_the_user_is_logged_in(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(wandb_run, "_logged_in", lambda: True)
    assert wandb_run.resolve_mode(WandbSection()) == "online"
    Path("wandb").mkdir(exist_ok=True)
    Path("wandb/settings").write_text("[default]\nmode = offline\n")
    assert wandb_run.resolve_mode(WandbSection()) == "offline"


def test_a_run_takes_wandbs_project_keeps_its_tables_and_leaves_the_callers_run_open(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    Path("ours").mkdir()
    with wandb.init(mode="offline", settings=wandb.Settings(silent=True, console="off")) as callers:
        weights_and_biases.log_audit(Config.from_dict({}), Path("ours"), ["column"], [["cell"]], ["line"])
        assert wandb.run is callers
        callers.log({"still": "open"})
    wandb.teardown()
    records = list(wandb_records("ours"))
    assert {record.run.project for record in records if record.HasField("run")} == {"theirs"}
    staged = [entry.local_path for record in records for entry in record.artifact.manifest.contents]
    assert staged and all(Path(path).is_relative_to(Path("ours").resolve()) for path in staged)


def test_wandbs_own_process_records_a_round_and_the_failure_of_a_training_that_is_gone():
    Path("ours").mkdir()
    run, picture = WandbProcess(), np.full((4, 4, 3), 200, np.uint8)
    run.start(WandbSection(), Path("ours"), {"seed": 3}, os.getpid())
    run.log({"loss": 0.5}, {"picture": picture}, {"table": (["image"], [[picture]])}, 1)
    run._writer.shutdown()
    run._process.communicate()
    (row,) = wandb_history("ours")
    assert row["loss"] == 0.5
    assert {name.split(".")[0] for name in row} >= {"picture", "table"}
    assert wandb_config("ours")["seed"] == 3
    assert [record.exit.exit_code for record in wandb_records("ours") if record.HasField("exit")] == [1]


def test_training_goes_on_when_wandbs_process_is_killed(caplog):
    run = WandbProcess()
    run._process.kill()
    run._process.wait()
    run.log({"loss": 0.5}, {}, {})
    run.finish({})
    assert caplog.text.count("the run goes on") == 1
