"""No training record has a say in how another is read, or in which split it falls."""

import numpy as np
import pytest
import torch
from PIL import Image

from fl_lightning.datamodules import FolderDataModule, NpzDataModule

RNG = np.random.default_rng(0)
SCANS, LABELS = RNG.integers(0, 256, (300, 8, 8)), np.arange(300) % 2


def rows_of(split):
    return {row.tobytes() for row in split.inputs.numpy()}


def npz_corpus(name, images, labels=LABELS, **options):
    np.savez(name, images=images, labels=labels[: len(images)])
    return NpzDataModule(root=f"{name}.npz", **options).corpus


def folder_corpus(root, images, **options):
    for number, image in enumerate(images):
        folder = root / ("test" if number % 2 else "train") / "ab"[number // 2 % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number:03}.tif")
    return FolderDataModule(root=str(root), **options).corpus


@pytest.mark.parametrize("evaluate_on", ["test", "validation"])
def test_one_more_record_moves_no_other_across_a_split(evaluate_on):
    before = npz_corpus("0", SCANS[:100].astype(np.uint8), evaluate_on=evaluate_on)
    for count in range(101, 120):
        after = npz_corpus(str(count), SCANS[:count].astype(np.uint8), evaluate_on=evaluate_on)
        assert rows_of(before.train) <= rows_of(after.train) and rows_of(before.test) <= rows_of(after.test)
        before = after
    assert before.decided_by_training is None


@pytest.mark.parametrize("clean", [SCANS / 255, SCANS / 127.5 - 1, (SCANS * 16).astype(np.int16), SCANS / 50 - 2.1])
def test_a_wild_training_record_leaves_an_arrays_scale_alone(clean):
    wild = clean.copy()
    wild[0] = 30000
    read = []
    for name, images in (("clean", clean), ("wild", wild)):
        np.savez(name, x_train=images[:280], y_train=LABELS[:280], x_test=images[280:], y_test=LABELS[280:])
        read.append(NpzDataModule(root=f"{name}.npz").corpus)
    assert torch.equal(read[0].train.inputs[1:], read[1].train.inputs[1:]) and read[1].decided_by_training is None
    assert (read[1].train.inputs[0] == 255).all()


@pytest.mark.parametrize("stray", [1.0000001, 1.02, 7.0, -0.01])
def test_floats_with_a_stray_pixel_in_every_image_read_and_split_as_the_bytes_do(stray):
    images = SCANS.copy()
    images[:, 0, 0] = 255 * (stray > 0)
    floats = images / 255
    floats[:, 0, 0] = stray
    clean, read = npz_corpus("bytes", images.astype(np.uint8)), npz_corpus("floats", floats)
    assert torch.equal(clean.train.inputs, read.train.inputs) and torch.equal(clean.test.inputs, read.test.inputs)


@pytest.mark.parametrize(
    "odd",
    [
        np.full((8, 8), 60000, np.uint16),
        np.full((8, 8), 1e9, np.float32),
        np.full((8, 8, 3), (255, 0, 0), np.uint8),
        np.zeros((20, 9), np.uint16),
    ],
    ids=["bright", "float", "colour", "size"],
)
def test_an_odd_training_file_changes_neither_scale_nor_channels_nor_size(odd, tmp_path):
    images = list((SCANS[:40] * 16).astype(np.uint16))
    plain, changed = folder_corpus(tmp_path / "a", images), folder_corpus(tmp_path / "b", [odd, *images[1:]])
    assert torch.equal(plain.train.inputs[1:], changed.train.inputs[1:]) and plain.train.inputs.max() == 254


def test_settings_decide_the_reading_and_much_clipping_gets_a_notice(tmp_path, caplog):
    images = (SCANS[:40] * 16).astype(np.uint16)
    corpus = folder_corpus(tmp_path, images, pixel_range=[0, 2040], channels=3, image_size=8)
    assert corpus.train.inputs[0].tolist() == [(2 * SCANS[0]).clip(max=255).tolist()] * 3
    assert "20 of 20 images have many values outside the scale" in caplog.text


def test_where_training_records_do_decide_the_data_says_so(tmp_path):
    dim_test = [np.full((8, 8), 900 if number % 2 else 4300, np.uint16) for number in range(12)]
    corpus = folder_corpus(tmp_path, dim_test)
    assert "data.pixel_range" in corpus.decided_by_training and corpus.train.inputs.max() < 255
    assert "decide_from" in npz_corpus("all", SCANS.astype(np.uint8), decide_from="all").decided_by_training
    np.savez("lone", x_train=SCANS[:5], y_train=[0, 1, 0, 1, 2], x_test=SCANS[5:9], y_test=LABELS[:4])
    assert "class '2'" in NpzDataModule(root="lone.npz").corpus.decided_by_training
