import random
import shutil
from pathlib import Path

import pytest
import torch

from fl_lightning import UserError
from fl_lightning.recording import Recorder, Recording, format as files
from fl_lightning.recording.callback import RecordUpdates
from helpers import fit

UPDATE = Path("rec/round_00002/client_b.safetensors")


def state(seed, size):
    return {"weight": torch.randn(size, generator=torch.Generator().manual_seed(seed)), "bias": torch.ones(2)}


def record(rounds=(1, 2, 3), size=8):
    for number in rounds:
        for seed, client in enumerate("ab", 10 * number):
            Recorder("rec").add(round=number, client=client, before=state(number, size), after=state(seed, size))


def as_first_written():
    """Recordings began without digests in their updates, and without receipts."""
    shutil.rmtree("rec/receipts")
    for path in Path("rec").glob("round_*/*"):
        files.write_state(path, files.read_state(path), entry=files.read_header(path)["entry"])


@pytest.fixture(params=["with digests", "without"])
def recording(request):
    record()
    if request.param == "without":
        as_first_written()


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def test_a_whole_recording_opens_in_silence(recording, caplog):
    Path("rec/round_00001/._client_a.safetensors").write_bytes(b"left by macOS")
    assert len(Recording.open("rec").updates) == 6
    assert caplog.text == ""


@pytest.mark.parametrize("pattern", ["round_*/*", "broadcasts/*"])
def test_any_flipped_bit_is_refused(pattern):
    record(rounds=[1])
    path = min(Path("rec").glob(pattern))
    for bit in random.Random(0).sample(range(8 * path.stat().st_size), 300):
        flip(path, bit)
        with pytest.raises(UserError, match="is damaged"):
            Recording.open("rec")
        flip(path, bit)


def test_a_zeroed_broadcast_is_refused(recording):
    path = max(Path("rec/broadcasts").iterdir())
    path.write_bytes(path.read_bytes()[:-16] + bytes(16))
    with pytest.raises(UserError, match=f"damaged.*{path.name}"):
        Recording.open("rec")


@pytest.mark.parametrize("number", [1, 3])
def test_a_file_that_is_cut_short_is_refused(number, recording):
    path = Path(f"rec/round_0000{number}/client_a.safetensors")
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(UserError, match="is damaged"):
        Recording.open("rec")


def test_a_zeroed_update_without_a_digest_is_noticed():
    record(size=4096)
    as_first_written()
    content = UPDATE.read_bytes()
    UPDATE.write_bytes(content[:5001] + bytes(4200) + content[9201:])
    assert "is all zeros" in Recording.open("rec").gaps[0]


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_deleted_update_is_noticed(number, recording, caplog):
    Path(f"rec/round_0000{number}/client_b.safetensors").unlink()
    assert Recording.open("rec").gaps
    assert "is not whole" in caplog.text


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_deleted_round_is_noticed(number, recording):
    shutil.rmtree(f"rec/round_0000{number}")
    assert Recording.open("rec").gaps


@pytest.mark.parametrize("copy", ["round_00002/client_b (1)", "round_00003/client_c", "round_00002 (1)/client_b"])
def test_a_stray_copy_is_refused(copy, recording):
    Path("rec", copy).parent.mkdir(exist_ok=True)
    shutil.copy(UPDATE, f"rec/{copy}.safetensors")
    with pytest.raises(UserError, match="stray file"):
        Recording.open("rec")


def test_a_site_that_sat_rounds_out_has_no_gaps():
    record(rounds=[2, 5])
    Recorder("rec").add(round=6, client="a", before=state(6, 8), after=state(7, 8))
    assert not Recording.open("rec").gaps


def test_a_round_that_is_played_again_keeps_only_its_new_cohort():
    class Resumed(RecordUpdates):
        def announce(self):
            return {}

    for seed in range(3):
        fit(Resumed(folder="rec"), rounds=1, clients_per_round=2, seed=seed)
    recording = Recording.open("rec")
    assert (len(recording.updates), recording.gaps) == (2, [])
