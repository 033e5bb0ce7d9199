from pathlib import Path

import wandb

from fl_lightning.app.config.schema import Config, WandbSection
from fl_lightning.app.reporters import weights_and_biases
from helpers import wandb_records


def test_wandb_offline_decides_although_the_user_is_logged_in(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(weights_and_biases, "_logged_in", lambda: True)
    assert weights_and_biases.resolve_mode(WandbSection()) == "online"
    Path("wandb").mkdir(exist_ok=True)
    Path("wandb/settings").write_text("[default]\nmode = offline\n")
    assert weights_and_biases.resolve_mode(WandbSection()) == "offline"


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
