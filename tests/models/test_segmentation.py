from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from fl_lightning.models.segmenters import SEGMENTERS, Segmenter
from fl_lightning.tasks import Scored, Segmentation
from helpers import summary

THREE = Segmentation(("background", "a", "b"))


def test_dice_is_monais_over_each_patients_slices(monai):
    outputs, masks = torch.randn(5, 3, 4, 6, 6), torch.randint(3, (5, 4, 6, 6))
    masks[0], masks[1] = 0, masks[1] % 2
    slices = THREE.scored(outputs.transpose(1, 2).flatten(0, 1), masks.flatten(0, 1))
    found = THREE.metrics(replace(slices, patients=torch.arange(5).repeat_interleave(4) * 7))
    reference = monai.metrics.DiceMetric(include_background=False, num_classes=3)
    reference(outputs.argmax(1, keepdim=True), masks[:, None])
    expected = [float(reference.aggregate()), *reference.aggregate("mean_batch").tolist()]
    assert [found["dice"], found["dice_a"], found["dice_b"]] == pytest.approx(expected)


@pytest.mark.parametrize("patients", [5, 25])
def test_the_interval_covers_the_mean_dice_in_about_95_of_100_studies(patients):
    covered, objective = [], Segmentation(("background", "lesion"))
    for dice in torch.from_numpy(np.random.default_rng(0).beta(2, 1, (400, patients))):
        counts = torch.stack([dice * 1000, torch.full_like(dice, 1000)], 1)[:, None].expand(-1, 2, -1)
        found = objective.metrics(Scored(counts, counts[..., 1], dice))
        covered.append(found["dice_low"] < 2 / 3 < found["dice_high"])
    assert 0.92 < np.mean(covered) < 0.99


def test_an_examples_loss_is_its_own():
    outputs, masks = torch.randn(4, 3, 5, 5), torch.randint(3, (4, 5, 5))
    alone = torch.cat([THREE.losses(outputs[[row]], masks[[row]]) for row in range(4)])
    assert torch.allclose(THREE.losses(outputs, masks), alone)


def test_one_logit_and_masks_with_a_channel_are_two_classes():
    objective, logits = Segmentation(("background", "lesion")), torch.randn(3, 1, 4, 4)
    assert objective.metrics(objective.scored(*objective.aligned(logits, (logits > 0).float())))["dice"] == 1


def test_the_best_constant_mask_marks_what_most_scans_mark():
    masks = torch.tensor([[[1, 1, 0, 0]], [[1, 1, 0, 0]], [[1, 1, 1, 0]]])
    assert THREE.constant(masks) == {"dice": pytest.approx(2 * 6 / (6 + 7))}


@pytest.mark.parametrize("name", SEGMENTERS)
@pytest.mark.parametrize(("trained", "given"), [((8, 8), (13, 5)), ((8, 8, 8), (5, 17, 9))])
def test_a_network_takes_any_shape(name, trained, given):
    assert SEGMENTERS[name]((2, *trained), 3)(torch.randn(1, 2, *given)).shape == (1, 3, *given)


def test_windows_put_each_voxel_back_in_its_place():
    class Same(Segmenter):
        def logits(self, inputs):
            return inputs

    volume = torch.randn(1, 2, 3, 21, 9)
    assert torch.allclose(Same((2, 4, 8, 8))(volume), volume, atol=1e-5)


@pytest.fixture
def scans():
    """Bright squares in the slices of 40 patients at two sites."""
    random, masks = np.random.default_rng(0), np.zeros((120, 12, 12), np.uint8)
    for mask, (top, left) in zip(masks, random.integers(4, size=(120, 2)) * 2, strict=True):
        mask[top : top + 4, left : left + 4] = 1
    images, patients = (masks * 120 + random.integers(40, 80, masks.shape)).astype(np.uint8), np.arange(120) // 3
    np.savez("scans.npz", images=images, masks=masks, patients=patients, sites=np.array(["a", "b"])[patients % 2])
    return "data.name=npz", "data.root=scans.npz", "wandb.mode=disabled", "output_dir=run"


def test_masks_over_scans_reach_the_page_only_when_asked(cli, scans):
    cli("train", *scans, "federation.rounds=1")
    cli("report", "run", "--images", "-o", "asked.html")
    assert "<figure>" not in Path("run/report.html").read_text(encoding="utf-8")
    assert "<h2>Predictions</h2>" in Path("asked.html").read_text(encoding="utf-8")


def test_it_learns_under_a_guarantee_for_each_patient(cli, scans):
    private = "callbacks.dp_sgd={unit: patient, noise_multiplier: 0.2, clip: 0.1}", "secure_noise=false"
    steps = "client.steps=10", "client.optimizer=adam", "client.lr=0.1", "federation.rounds=2"
    cli("train", *scans, "model.name=pixelwise", *private, *steps)
    assert summary("run")["site/a/dice_low"] > 0.5


def test_a_classifier_is_refused_for_masks(cli, scans):
    assert "model.name=unet" in cli("train", *scans, "model.name=mlp")[1]
