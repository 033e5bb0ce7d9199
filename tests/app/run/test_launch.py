import json
from pathlib import Path

import pytest

from fl_lightning.app.reporters.folder import FolderReporter
from fl_lightning.app.run.launch import cores_of_process
from helpers import SMALL


@pytest.mark.parametrize(
    ("environment", "option", "cause"),
    [
        ({}, "fabric.num_nodes=2", "nothing started the other nodes"),
        ({"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2"}, "fabric.devices=1", "SLURM started 2 processes"),
        ({"WORLD_SIZE": "2", "LOCAL_RANK": "0"}, "fabric.devices=1", "launcher started 2 processes"),
    ],
)
def test_processes_that_the_config_does_not_expect_are_refused(environment, option, cause, cli, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    status, output = cli("train", *SMALL, option)
    assert status == 2 and cause in output


def test_slurm_tasks_that_are_bound_to_their_own_cores_use_them_all(monkeypatch):
    for name, value in {"SLURM_NTASKS": "2", "SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "8"}.items():
        monkeypatch.setenv(name, value)
    assert cores_of_process(4, devices=2) == cores_of_process(8, devices=2) == 4


def test_a_model_that_ends_with_no_finite_loss_is_a_failed_run(cli):
    status, output = cli("train", *SMALL, "federation.rounds=1", "federation.server_lr=1e30")
    assert status == 1 and "not finite" in output


def test_a_run_is_not_finished_while_it_is_extended(cli, monkeypatch):
    cli("train", *SMALL, "output_dir=run")
    seen = []
    monkeypatch.setattr(
        FolderReporter, "on_round", lambda *_: seen.append(json.loads(Path("run/summary.json").read_text()))
    )
    assert cli("train", "--resume", "run", "federation.rounds=3")[0] == 0 and not seen[0]["finished"]
