import pytest
import torch

from fl_lightning.models.backbones import Backbone, load_backbone
from helpers import SMALL, summary


@pytest.fixture(params=["timm", "hf"])
def backbone(request):
    if request.param == "timm":
        timm = pytest.importorskip("timm")
        timm.models.save_for_hf(timm.create_model("test_resnet"), "folder", safe_serialization=True)
    else:
        transformers = pytest.importorskip("transformers")
        config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
        transformers.Dinov2Model(config).save_pretrained("folder")
        transformers.BitImageProcessor(crop_size={"height": 28, "width": 28}).save_pretrained("folder")
    return [
        f"model.name={request.param}/folder",
        "model.input_size=28",
        "model.feature_cache=cache",
        "data.test_samples=160",
    ]


def test_a_frozen_backbone_stays_out_of_the_message_and_runs_once_an_image(backbone, cli, monkeypatch):
    seen, forward = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda self, images: (seen.append(len(images)), forward(self, images))[1])
    for folder in ("first", "second"):
        seen.clear()
        status, output = cli("train", *SMALL, *backbone, "callbacks.dp_sgd.target_epsilon=1", f"output_dir={folder}")
        assert status == 0, output
        assert sum(seen) == 1 + (80 + 160) * (folder == "first")
    state, original = torch.load("first/model.pt"), load_backbone(backbone[0].partition("=")[2], 28).state_dict()
    assert all(torch.equal(state[f"backbone.{name}"], tensor) for name, tensor in original.items())
    assert summary("first")["comm/uplink_bytes"] == 2 * 5 * 4 * (state["network.0.weight"].numel() + 10)


def test_the_attack_sees_images_and_an_unfrozen_backbone_trains(backbone, cli):
    # In round 1 the head is zero and passes no gradient back, which the attacker has to get round.
    assert cli("train", *SMALL, *backbone, "callbacks.imprint.rounds=[1,2]", "output_dir=attacked")[0] == 0
    assert min(row["imprint/recovered"] for row in torch.load("attacked/checkpoint.ckpt")["history"]) > 0.8
    assert cli("train", *SMALL, *backbone, "model.frozen=false", "output_dir=tuned")[0] == 0
    assert summary("tuned")["comm/uplink_bytes"] > 10 * summary("attacked")["comm/uplink_bytes"]
