import argparse
import copy
import json
import os
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from lightning.fabric.utilities import AttributeDict
from omegaconf import OmegaConf
from torch import nn

from fl_lightning import UserError
from fl_lightning.recording import Recorder, Recording
from fl_lightning.recording.state_files import load_state
from helpers import python


def state(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2)).state_dict()


def same(first, second):
    return len(first) == len(second) and all(map(torch.equal, first.values(), second.values()))


def record(rounds=2, clients=("a", "b")):
    for number in range(1, rounds + 1):
        for place, client in enumerate(clients):
            Recorder("rec").add(round=number, client=client, before=state(number), after=state(10 * number + place))


def test_sites_that_write_at_once_store_each_broadcast_once_and_read_back_exactly():
    names = ["St Mary/East", "st mary/east", "../up", 2, 10, "é"]
    before, afters = state(), {str(name): state(seed) for seed, name in enumerate(names, 1)}
    options = [{"client": name, "after": afters[str(name)], "examples": np.int64(5), "lr": 0.1} for name in names]
    sites = [threading.Thread(target=Recorder("rec").add, kwargs={"round": 0, "before": before, **o}) for o in options]
    for site in sites:
        site.start()
    for site in sites:
        site.join()
    recording = Recording.open("rec")
    assert sorted(recording.clients) == sorted(afters) and recording.clients.index("2") < recording.clients.index("10")
    assert len(list(Path("rec/broadcasts").iterdir())) == 1 and list(Path().iterdir()) == [Path("rec")]
    for update in recording.updates:
        assert list(update.sent()) == list(before) and (update.entry.examples, update.entry.lr) == (5, 0.1)
        assert same(update.before(), before) and same(update.sent(), afters[update.entry.client])


def test_the_recorder_imports_neither_lightning_nor_wandb():
    code = "import sys; from fl_lightning.recording import Recorder, RecordingMod;"
    code += "print([name for name in ('lightning', 'pytorch_lightning', 'wandb', 'flwr') if name in sys.modules])"
    assert python("-c", code).stdout == "[]\n"


def test_slips_are_refused_and_nothing_is_overwritten():
    model, recorder = nn.Linear(2, 2), Recorder("rec")
    with pytest.raises(UserError, match="deepcopy"):
        recorder.add(round=1, client=0, before=model.state_dict(), after=model.state_dict())
    with pytest.raises(UserError, match=r"'weight' has the shape \(3, 2\)"):
        recorder.add(round=1, client=0, before=model.state_dict(), after=nn.Linear(2, 3).state_dict())
    record(rounds=1)
    record(rounds=1)
    with pytest.raises(UserError, match="never overwritten"):
        recorder.add(round=1, client="a", before=state(1), after=state(99))
    assert same(Recording.open("rec").updates[0].sent(), state(10))


@pytest.mark.parametrize("tear", ["missing", "partial"])
def test_a_torn_last_round_is_skipped_with_a_notice(tear, caplog):
    record(rounds=3)
    path = Path(Recording.open("rec").updates[-1].source)
    content = path.read_bytes()
    path.unlink()
    if tear == "partial":
        Path(f"{path}.12345678.part").write_bytes(content[:-5])
    assert [update.entry.round for update in Recording.open("rec").updates] == [1, 1, 2, 2]
    assert "round_00003, is torn and is skipped" in caplog.text


def test_damage_elsewhere_and_a_newer_version_are_refused():
    record()
    Path("rec/round_00001/client_a.safetensors").write_bytes(b"junk")
    with pytest.raises(UserError, match=r"damaged: cannot read .*client_a"):
        Recording.open("rec")
    Path("rec/manifest.json").write_text(json.dumps({"format": "fl-lightning recording", "version": 2}))
    with pytest.raises(UserError, match="version 2"):
        Recording.open("rec")
    with pytest.raises(UserError, match="is not a recording"):
        Recording.open("nowhere")


def test_weights_are_read_from_the_files_that_users_save():
    weights = state()
    settings = AttributeDict(args=argparse.Namespace(lr=1), config=OmegaConf.create({"a": [1]}), root=Path("x"))
    torch.save({"epoch": 1, "state_dict": weights, "hyper_parameters": settings}, "lightning.ckpt")
    torch.save({"model": weights, "train_conf": {"train": {}}, "meta_props": {"best": np.float64(1)}}, "nvflare.pt")
    torch.save(list(weights.values()), "list.pt")
    safetensors.torch.save_file(dict(weights), "named.safetensors")
    np.savez("list.npz", *[tensor.numpy() for tensor in [*weights.values(), *weights.values()]])
    np.savez("named.npz", **{name: tensor.numpy() for name, tensor in weights.items()})
    for name in ("lightning.ckpt", "nvflare.pt", "list.pt", "named.npz"):
        assert same(load_state(Path(name)), weights), name
    assert same(dict(sorted(load_state(Path("named.safetensors")).items())), dict(sorted(weights.items())))
    assert same(load_state(Path("list.npz")), dict(enumerate([*weights.values(), *weights.values()])))


def test_torchs_old_format_is_read_where_torch_can_do_that_safely():
    torch.save(state(), "old.pth", _use_new_zipfile_serialization=False)
    try:
        torch.load("old.pth", weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(UserError, match=r"format from before torch 1\.6"):
            load_state(Path("old.pth"))
    else:
        assert same(load_state(Path("old.pth")), state())


class Touching:
    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        return self.function, ("touched",)


def test_no_file_runs_code():
    torch.save({"state_dict": state(), "extra": Touching(np.ones)}, "ignored.pt")
    assert same(load_state(Path("ignored.pt")), state())
    torch.save({"state_dict": state(), "extra": Touching(os.mkdir)}, "code.pt")
    np.savez("code.npz", np.array([Touching(os.mkdir)], dtype=object))
    torch.save(copy.deepcopy(nn.Linear(1, 1)), "module.pt")
    Path("empty.pt").touch()
    Path("text.pt").write_text("hello")
    for name in ("code.pt", "code.npz", "module.pt", "empty.pt", "text.pt", "missing.pt"):
        with pytest.raises(UserError, match=name):
            load_state(Path(name))
    assert not Path("touched").exists()
