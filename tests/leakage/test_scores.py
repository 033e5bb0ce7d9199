import itertools
import math

import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from fl_lightning import leakage
from fl_lightning.errors import UserError
from fl_lightning.tasks import Image, psnr


def test_matching_is_optimal():
    for _ in range(10):
        originals, candidates = torch.rand(4, 1, 3, 3), torch.rand(5, 1, 3, 3)
        best = max(
            itertools.permutations(range(5), 4),
            key=lambda order: psnr(originals, candidates[list(order)]).sum(),
        )
        assert leakage.match(originals, candidates).tolist() == list(best)


def test_psnr_and_ssim_match_scikit_image():
    originals = torch.rand(1, 3, 96, 96)
    noisy = (originals + 0.1 * torch.randn_like(originals)).clamp(0, 1)
    a, b = originals[0].numpy(), noisy[0].numpy()
    options = {"data_range": 1, "channel_axis": 0, "gaussian_weights": True, "use_sample_covariance": False}
    assert float(psnr(originals, noisy)) == pytest.approx(peak_signal_noise_ratio(a, b, data_range=1), abs=1e-3)
    assert float(Image((3, 96, 96)).likeness(originals, noisy)["ssim"]) == pytest.approx(
        structural_similarity(a, b, **options), abs=3e-3
    )
    assert float(psnr(originals, originals)) == 100


@pytest.mark.parametrize("side", [1, 2, 5, 6, 8])
def test_tiny_images_have_an_ssim(side):
    images = torch.rand(2, 1, side, side)
    assert Image((1, side, side)).likeness(images, images)["ssim"].tolist() == pytest.approx([1, 1])


def test_means_cover_every_image_and_stand_beside_floors():
    originals, unrelated = torch.rand(10, 1, 12, 12), torch.rand(200, 1, 12, 12)
    scores = leakage.score_reconstructions(
        originals,
        originals[[7, 2, 4]],
        unrelated=unrelated,
        classifier=lambda x: x[:, 0, 0, 0],
        labels=originals[:, 0, 0, 0],
    )
    means, blind = scores.means(), 10 * math.log10(12)
    assert scores.reconstructions.recovered.nonzero().flatten().tolist() == [2, 4, 7]
    assert [means[name] for name in ("recovered", "reidentified", "classifier_accuracy")] == pytest.approx([0.3] * 3)
    assert (means["psnr"], means["psnr_floor"]) == pytest.approx((30 + 0.7 * blind, blind), abs=0.3)
    assert means["recovered_floor"] == 0 and means["reidentified_floor"] == pytest.approx(3 / 210, rel=0.01)


def test_reidentification_sees_through_noise_and_noise_alone_scores_chance():
    originals, gallery = torch.rand(200, 1, 28, 28), leakage.Gallery(torch.rand(800, 1, 28, 28))
    buried = (originals + torch.randn_like(originals)).clamp(0, 1)
    assert psnr(originals, buried).max() < 10 and gallery.reidentified(originals, buried).float().mean() > 0.95
    assert float(gallery.reidentified(originals, torch.rand_like(originals)).float().mean()) == pytest.approx(
        gallery.chance(200, 200), abs=0.08
    )
    assert not gallery.reidentified(originals, originals[:0]).any()


def test_lpips_matches_its_published_values(real_data):
    lpips = leakage.load_lpips(str(real_data / "vgg16_features.pt"))
    for shape, expected in (((1, 3, 32, 32), 1.17425), ((1, 1, 32, 32), 0.56359), ((1, 1, 28, 28), 0.55819)):
        ramp = torch.linspace(0, 1, math.prod(shape)).view(shape)
        assert float(lpips(ramp, 1 - ramp)) == pytest.approx(expected, abs=1e-4)
    tiny = torch.rand(4, 1, 8, 8)
    means = leakage.score_reconstructions(tiny, tiny[:2], unrelated=torch.rand(9, 1, 8, 8), lpips=lpips).means()
    assert means["lpips_tier/exact"] == 0.5 and 0 < means["lpips"] < means["lpips_floor"]


def test_without_weights_lpips_is_left_out_with_one_notice(caplog, tmp_path):
    caplog.set_level("INFO", "fl_lightning")
    leakage.load_lpips.cache_clear()
    assert leakage.load_lpips(None) is None is leakage.load_lpips(None) and caplog.text.count("LPIPS is left out") == 1
    torch.save({}, tmp_path / "empty.pt")
    for name in ("empty.pt", "missing.pt"):
        with pytest.raises(UserError, match=name):
            leakage.load_lpips(name)


def test_the_thesiss_tiers():
    shares = leakage.tier_shares(torch.tensor([0.001, 0.02, 0.3, 0.4, 0.9]))
    assert shares == {"exact": 0.2, "largely_intact": 0.4, "partial": 0.2, "distorted": 0.2}
