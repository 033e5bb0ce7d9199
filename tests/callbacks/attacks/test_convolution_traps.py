"""Traps in a convolution need only the weights, whatever the network's blocks, normalization and optimizer are."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from victims import Network, PureNoise, attacked

from fl_lightning import FederatedData, NotApplicableError, Verdict, callbacks as c, leakage
from fl_lightning.callbacks.attacks.scoring import report
from fl_lightning.callbacks.attacks.scoring.candidates import Certain
from fl_lightning.callbacks.attacks.traps import convolution
from fl_lightning.models import build_network
from fl_lightning.toolkit.data import ArraySamples

NORMS = {"batch": nn.BatchNorm2d, "group": partial(nn.GroupNorm, 4), "none": nn.Identity}


@pytest.fixture(autouse=True)
def few_public_cells(monkeypatch):
    monkeypatch.setattr(convolution, "PUBLIC_CELLS", 512)


def scenes(*sizes, sides=(16, 16), masks=False):
    generator = torch.Generator().manual_seed(0)

    def draw(count):
        coarse = torch.rand(count, 1, *(side // 2 for side in sides), generator=generator)
        images = F.interpolate(coarse, sides, mode="bilinear" if len(sides) == 2 else "trilinear")
        return ArraySamples.of(images, (images > 0.6).float() if masks else torch.arange(count) % 2)

    return FederatedData(clients=[draw(size) for size in sizes], test=draw(100), public=draw(100))


class Block(nn.Module):
    """As a stranger would write it: functional activations, a sum, and a last scale that starts at zero."""

    def __init__(self, channels, out, norm):
        super().__init__()
        self.first, self.second = nn.Conv2d(channels, out, 3, out // channels, 1), nn.Conv2d(out, out, 3, padding=1)
        self.norms = nn.ModuleList([norm(out), norm(out)])
        self.shortcut = nn.Conv2d(channels, out, 1, 2) if out > channels else nn.Identity()
        for parameter in self.norms[1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, x):
        branch = self.norms[1](self.second(F.relu(self.norms[0](self.first(x)), inplace=True)))
        return F.relu(branch + self.shortcut(x))


def residual(norm="batch", **options):
    torch.manual_seed(0)
    blocks = (Block(channels, out, NORMS[norm]) for channels, out in ((16, 32), (32, 64), (64, 64)))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2)
    return Network(nn.Conv2d(1, 16, 3, padding=1), NORMS[norm](16), nn.ReLU(), *blocks, *head, **options)


@pytest.mark.parametrize("norm", NORMS)
def test_a_residual_network_gives_patches_of_most_images_away(norm):
    metrics, _ = attacked(c.TrapWeights(), module=residual(norm), data=scenes(8))
    assert metrics["leaks"]
    assert metrics["patches/reidentified"] > 0.5


def test_so_it_does_over_several_steps_of_adam_behind_secure_aggregation():
    module = residual(optimizer=torch.optim.Adam, lr=1e-3)
    metrics, _ = attacked(
        c.TrapWeights(client=0), c.SecureAggregation(), module=module, data=scenes(12, 12), batch_size=4
    )
    assert metrics["leaks"]


def test_a_segmenter_of_volumes_with_pooling_and_no_linear_layer_leaks():
    torch.manual_seed(0)
    layers = nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.AvgPool3d(2), nn.Conv3d(8, 32, 3, padding=1), nn.ReLU()
    head = nn.Conv3d(32, 1, 1), nn.Upsample(scale_factor=2)
    module = Network(*layers, *head, loss=F.binary_cross_entropy_with_logits)
    assert attacked(c.TrapWeights(), module=module, data=scenes(4, sides=(8, 8, 8), masks=True))[0]["leaks"]


def test_an_update_of_noise_is_no_leak():
    _, outcome = attacked(c.TrapWeights(), PureNoise(), module=residual(), data=scenes(8))
    assert outcome.attacks[0].verdict is Verdict.NOT_BROKEN


class Plain(nn.Module):
    """No normalization, and functional activations and pooling."""

    def __init__(self, activation=F.relu):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 12, 3, 2, 1), nn.Conv2d(12, 48, 3, padding=1)
        self.head, self.activation = nn.Linear(48 * 16, 2), activation

    def forward(self, x):
        x = self.activation(self.second(self.activation(self.first(x))))
        return self.head(F.max_pool2d(x, 2).flatten(1))


OPTIMIZERS = {
    "adamw": {"optimizer": torch.optim.AdamW, "lr": 1e-3},
    "momentum": {"lr": 0.05, "momentum": 0.9, "weight_decay": 5e-4},
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("norm", ["group", "none"])
def test_several_steps_do_not_hide_a_small_network_with_pooling(norm, optimizer):
    torch.manual_seed(0)
    network = Plain() if norm == "none" else build_network("cnn", (1, 16, 16), 2)
    module = Network(network, **OPTIMIZERS[optimizer])
    assert attacked(c.TrapWeights(), module=module, data=scenes(64), batch_size=16)[0]["leaks"]


def test_a_site_with_one_class_leaks_whichever_it_is():
    for label in (0, 1):
        torch.manual_seed(0)
        data = scenes(32)
        data.clients = [ArraySamples.of(data.clients[0].whole()[0], torch.full((32,), label))]
        assert attacked(c.TrapWeights(), module=Network(Plain()), data=data, batch_size=16)[0]["leaks"]


@pytest.mark.parametrize("sides", [(16, 16), (8, 8, 8)])
def test_monais_unet_leaks_though_its_normalization_has_no_weights(sides, monai):
    networks = monai.networks.nets
    torch.manual_seed(0)
    module = Network(networks.UNet(len(sides), 1, 1, (16, 64), (2,)), loss=F.binary_cross_entropy_with_logits)
    assert attacked(c.TrapWeights(), module=module, data=scenes(4, sides=sides, masks=True))[0]["leaks"]


def test_traps_that_the_clients_steps_would_spoil_say_not_tested():
    torch.manual_seed(0)
    module = Network(Plain(torch.tanh), **OPTIMIZERS["adamw"])
    _, outcome = attacked(c.TrapWeights(), module=module, data=scenes(32), batch_size=8)
    assert outcome.attacks[0].verdict is Verdict.FAILED
    assert "too few public images" in outcome.attacks[0].detail


@pytest.mark.parametrize("protocol", ["flip", "flop"])
def test_a_server_announces_a_range_in_which_the_traps_survive_adam_and_8_bits(protocol):
    options = {"module": residual(optimizer=torch.optim.Adam, lr=1e-3), "data": scenes(24), "protocol": protocol}
    metrics, outcome = attacked(c.TrapWeights(), c.DynamicQuantization(), batch_size=8, **options)
    assert metrics["leaks"]
    assert outcome.metrics["quantization/beta"] > 0.5


@pytest.mark.parametrize("spoiler", [c.FedProx, c.Sparsification])
def test_traps_that_fail_where_nothing_adds_noise_say_not_tested(spoiler):
    torch.manual_seed(0)
    module = Network(build_network("cnn", (1, 16, 16), 2), **OPTIMIZERS["adamw"])
    _, outcome = attacked(c.TrapWeights(), spoiler(), module=module, data=scenes(64), batch_size=16)
    assert outcome.attacks[0].verdict is Verdict.FAILED
    assert "no defence added noise" in outcome.attacks[0].detail


def test_certain_guesses_that_unlike_decoys_cannot_confirm_say_not_tested():
    figures = dict.fromkeys(
        ("reidentified", "floor", "floor_if_alike", "recovered", "psnr", "is_common"), torch.zeros(9)
    )
    part = SimpleNamespace(
        **figures,
        found=SimpleNamespace(**figures),
        candidates=SimpleNamespace(subject=SimpleNamespace(inputs=None)),
        owners=torch.zeros(9),
        has_clear_patch=None,
        certain=Certain(records=9, decoys=0, risk=1.0, risk_if_alike=1e-4),
        doubt=None,
    )
    assert report.SiteLeak([part], 0, 0.001).undecided == report.UNLIKE


def test_convolutions_that_hold_no_traps_say_not_tested():
    module = Network(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    _, outcome = attacked(c.TrapWeights(), module=module, data=scenes(32))
    assert outcome.attacks[0].verdict is Verdict.FAILED


def test_a_network_with_no_place_for_traps_is_refused_with_the_cause():
    module = Network(nn.Conv2d(1, 1, 3, padding=1), loss=F.binary_cross_entropy_with_logits)
    with pytest.raises(NotApplicableError, match="hidden convolution"):
        attacked(c.TrapWeights(), module=module, data=scenes(8, masks=True))


def test_patches_are_put_back_where_they_were_cut_also_past_the_border():
    originals, decoys = torch.rand(40, 1, 8, 8, generator=torch.Generator().manual_seed(0)).split([2, 38])
    padded = F.pad(originals[1], (2, 2, 2, 2), value=torch.nan)
    patches = torch.stack([padded[:, top : top + 6, left : left + 6] for top in (0, 6) for left in (0, 6)])
    matches = leakage.Windows((range(-2, 5, 2),) * 2).match(originals, patches, leakage.Gallery(decoys))
    assert torch.equal(matches.found.images[1], originals[1])
    assert matches.found.reidentified.tolist() == matches.is_clear.tolist() == [False, True]
    assert (matches.certain, matches.mistaken, matches.copies) == (1, 0, 4)


def test_a_few_certain_guesses_count_among_hundreds_unless_they_name_decoys_as_often():
    images = torch.rand(1000, 1, 6, 6, generator=torch.Generator().manual_seed(0))
    match = partial(leakage.Windows((range(1),) * 2).match, images[:500], gallery=leakage.Gallery(images[500:]))
    blurred = 0.8 * images + 0.2 * images.flip(-1)
    blind = match(images[:12].flip(-1))
    assert match(blurred[:12]).risk(0.5, blind) <= 2 * 0.5**12
    assert match(blurred[494:506]).risk(0.5, match(blurred[494:506])) > 0.5
