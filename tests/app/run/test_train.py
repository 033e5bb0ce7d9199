import http.server
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from PIL import Image

from fl_lightning.app.config.files import load_layers, merged, shipped_configs
from fl_lightning.app.reporters import wandb_run
from fl_lightning.app.run.exit_status import exit_status_of
from fl_lightning.app.run.folder import locked
from fl_lightning.datamodules import NamedDataModule
from helpers import ROOT, SMALL, free_port, python, rows, saved_weights, summary, wandb_config, wandb_history

NOISY = (*SMALL, "callbacks.dp_sgd.noise_multiplier=1", "callbacks.quantization={}", "federation.clients_per_round=3")


def pictures(folder):
    return [
        np.asarray(Image.open(path))
        for path in Path(folder).glob("wandb/offline-run-*/files/media/images/imprint/*.png")
    ]


def test_the_quickstart_learns_and_fills_its_folder_and_its_wandb_run(cli):
    status, output = cli("train", "--config", ROOT / "configs/quickstart.yaml")
    (folder,) = Path("runs").glob("quickstart-*")
    found, history = summary(folder), wandb_history(folder)
    assert status == 0 and "LEAKS" in output and "No guarantee" in output
    assert found["global/accuracy"] > 0.8 and found["imprint/recovered"] > 0.7 and found["privacy"] == []
    assert found["best_of_last_5"]["global/accuracy"] == max(float(row["global/accuracy"]) for row in rows(folder)[-5:])
    expected = (
        "config.yaml model.pt checkpoint.ckpt report.html media/accuracy.png media/beta.png media/class_counts.png"
    )
    assert all((folder / name).is_file() for name in expected.split())

    assert [row["round"] for row in history] == [int(row["round"]) for row in rows(folder)] == list(range(1, 21))
    for logged, row in zip(history, rows(folder), strict=True):
        written = {name: text if isinstance(logged[name], str) else float(text) for name, text in row.items() if text}
        assert written == {name: logged[name] for name in written}
    assert wandb_config(folder)["callbacks"]["quantization"]["bits"] == 8
    assert all(
        any(name.startswith(f"plots/{plot}") for name in history[-1]) for plot in ("accuracy", "beta", "class_counts")
    )
    assert any(name.startswith("imprint/images_table") for name in history[0])
    assert len(pictures(folder)) == 5 and all(50 < picture.mean() < 200 for picture in pictures(folder))


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_runs_a_round(name, cli):
    config, source = merged(load_layers([name], [])), NamedDataModule().corpus
    arrays = {"train_images": source.train.inputs[:60, 0], "train_labels": source.train.labels[:60]}
    np.savez(
        config["data"]["name"], **arrays, test_images=source.test.inputs[:150, 0], test_labels=source.test.labels[:150]
    )
    reduced = [
        "data.root=.",
        "data.image_size=null",
        "data.samples_per_client=2",
        "client.steps=1",
        "wandb.mode=disabled",
    ]
    reduced += ["federation.rounds=1", "federation.clients=2", "federation.clients_per_round=null"]
    if "/" in config["model"]["name"]:
        reduced.append("model.name=scattering" if "project" in config["model"] else "model.name=mlp")
    if config["model"]["name"] == "resnet18":
        reduced.append("callbacks.eavesdropper.strategies=[raw]")
    status, output = cli("train", "--config", name, *reduced, "output_dir=run")
    assert status == 0 and summary("run")["round"] == 1, output


def test_a_resumed_run_and_its_saved_config_repeat_it_bit_for_bit(cli):
    options = (*NOISY, "callbacks.eavesdropper={}", "wandb.mode=offline")
    cli("train", *options, "federation.rounds=6", "output_dir=whole")
    cli("train", *options, "federation.rounds=3", "output_dir=parts")
    with Path("parts/metrics.csv").open("a") as file:
        file.write("4,half a li")
    assert cli("train", "--resume", "parts", "federation.rounds=6")[0] == 0
    assert cli("train", "--config", "parts/config.yaml", "output_dir=again", "wandb.mode=disabled")[0] == 0
    for folder in ("parts", "again"):
        assert torch.equal(saved_weights(folder), saved_weights("whole"))
        assert [row | {"time/round_seconds": 0} for row in rows(folder)] == [
            row | {"time/round_seconds": 0} for row in rows("whole")
        ]
    assert sorted(row["round"] for row in wandb_history("parts")) == [1, 2, 3, 4, 5, 6]
    status, output = cli("train", "--resume", "parts", "callbacks.dp_sgd.noise_multiplier=9")
    assert status == 2 and "callbacks.dp_sgd.noise_multiplier cannot change" in output


def test_a_folder_is_never_overwritten_or_shared(cli):
    cli("train", *SMALL, "output_dir=run")
    before = Path("run/model.pt").read_bytes()
    status, output = cli("train", *SMALL, "seed=1", "output_dir=run")
    assert status == 2 and "never overwritten" in output
    with locked(Path("run")):
        status, output = cli("train", "--resume", "run", "federation.rounds=3")
    assert status == 2 and "another run is writing" in output and Path("run/model.pt").read_bytes() == before


def test_divergence_stops_the_run_and_the_checkpoint_stands(cli):
    status, output = cli("train", *SMALL, "client.lr=1e30", "federation.rounds=5", "output_dir=run")
    assert status == 1 and "round 2: the update of client 0 is not finite" in output
    assert torch.load("run/checkpoint.ckpt")["round"] == 1 and not summary("run")["finished"]


@pytest.mark.parametrize("allowed", [False, True])
def test_private_images_reach_wandb_only_when_allowed(allowed, cli):
    source = NamedDataModule().corpus.train
    np.savez("own.npz", images=source.inputs[:, 0], labels=source.labels)
    options = "data.name=npz", "data.root=own.npz", "wandb.mode=offline", f"wandb.upload_private_images={allowed}"
    cli("train", *SMALL, *options, "callbacks.imprint.attacker=paper", "federation.clients=1", "output_dir=run")
    assert Path("run/media/imprint_client_0_round_1.png").exists()
    assert bool(pictures("run")) == allowed == any("table" in name for name in wandb_history("run")[0])


def test_wandb_failing_in_the_middle_does_not_stop_training(cli, monkeypatch):
    monkeypatch.setattr(wandb.Run, "log", lambda *_, **__: 1 / 0)
    status, output = cli("train", *SMALL, "wandb.mode=offline", "output_dir=run")
    assert status == 0 and "the run goes on" in output and summary("run")["finished"]


def test_a_wandb_server_that_is_down_leaves_an_offline_run(cli, monkeypatch):
    class Down(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(503)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Down) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        wandb.teardown()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setattr(wandb_run, "TIMEOUT_SECONDS", 1)
        status, output = cli("train", *SMALL, "wandb.mode=online", "output_dir=run")
        wandb.teardown()
        server.shutdown()
    assert status == 0 and "could not start online" in output and len(wandb_history("run")) == 2


def test_a_stop_that_arrives_in_a_finalizer_is_not_lost():
    class Finalized:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def command():
        Finalized()
        for _ in range(1000):
            time.sleep(0.01)

    assert exit_status_of(command) == 128 + signal.SIGTERM


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_saves_its_last_round_and_resumes(stop, cli, request):
    # A shell starts its background jobs with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def stop_soon():
        while not (Path("run/metrics.csv").exists() and len(rows("run")) > 3):
            time.sleep(0.01)
        os.kill(os.getpid(), stop)

    threading.Thread(target=stop_soon, daemon=True).start()
    status, output = cli(
        "train", *NOISY, "federation.rounds=10000", "federation.checkpoint_every=10000", "output_dir=run"
    )
    reached = torch.load("run/checkpoint.ckpt")["round"]
    assert status == 128 + stop and "--resume run" in output and reached >= 3
    assert cli("train", "--resume", "run", f"federation.rounds={reached + 2}")[0] == 0
    cli("train", *NOISY, f"federation.rounds={reached + 2}", "output_dir=whole")
    assert torch.equal(saved_weights("run"), saved_weights("whole"))


@pytest.mark.slow
def test_a_run_killed_at_twenty_random_moments_ends_as_an_unbroken_one(cli):
    options = (*NOISY, "federation.rounds=120", "federation.checkpoint_every=2", "data.test_samples=8")
    assert int(python(ROOT / "tests/scripts/killer.py", *options).stdout.split()[-1]) == 20
    assert cli("train", "--resume", "run")[0] == 0 == cli("train", *options, "output_dir=whole")[0]
    assert (
        torch.equal(saved_weights("run"), saved_weights("whole"))
        and summary("run")["privacy"] == summary("whole")["privacy"]
    )
    assert [int(row["round"]) for row in rows("run")] == list(range(1, 121))


@pytest.mark.slow
def test_two_nodes_under_torchrun_give_one_nodes_weights(cli):
    options = (*NOISY, "callbacks.imprint.attacker=paper", "wandb.mode=offline")
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [ROOT / "train.py", *options, "fabric.num_nodes=2", "output_dir=nodes"]
    nodes = [
        subprocess.Popen([*launcher, "--local-addr=127.0.0.1", f"--node-rank={rank}", *command]) for rank in (0, 1)
    ]
    assert [node.wait(timeout=300) for node in nodes] == [0, 0]
    cli("train", *options, "output_dir=one")
    assert (saved_weights("nodes") - saved_weights("one")).abs().max() < 1e-6
    assert len(pictures("nodes")) == len(pictures("one")) == 4  # three sites in the first round, and one more after
    assert all(picture.mean() > 50 for picture in pictures("nodes"))


def test_a_failed_rank_ends_the_run_with_its_own_error():
    Path("failing.py").write_text(
        "import os\nfrom fl_lightning import FederatedCallback\n\n\nclass Failing(FederatedCallback):\n"
        "    def on_commit(self, commit):\n"
        "        assert commit.round < 2 or os.environ['LOCAL_RANK'] == '0', 'rank 1 broke'\n"
    )
    done = python(
        ROOT / "train.py",
        *SMALL,
        "fabric.devices=2",
        "callbacks.failing.class_path=failing.Failing",
        "output_dir=run",
        check=False,
    )
    assert done.returncode != 0 and "rank 1 broke" in done.stderr
    assert torch.load("run/checkpoint.ckpt")["round"] == 1
