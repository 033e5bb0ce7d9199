import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch

from fl_lightning import load_model
from fl_lightning.app.prediction.description import digest_of
from fl_lightning.errors import UserError
from fl_lightning.models.backbones import Backbone, build_backbone, load_backbone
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


def tiny_model(kind, transformers):
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    patches = vision | {"image_size": 32, "patch_size": 8}
    square, cut = {"height": 32, "width": 32}, {"shortest_edge": 40}
    if kind == "bgr":
        config = transformers.MobileViTConfig(image_size=32, hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7)
        model = transformers.MobileViTModel(config)
        for layer in model.modules():
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)
            elif isinstance(layer, torch.nn.BatchNorm2d):
                layer.reset_parameters()
        return model, transformers.MobileViTImageProcessor(size=cut, crop_size=square)
    if kind == "clip":
        config = transformers.CLIPConfig(
            text_config=vision | {"vocab_size": 9}, vision_config=patches, projection_dim=8
        )
        return transformers.CLIPModel(config), transformers.CLIPImageProcessor(size=cut, crop_size=square)
    if kind == "mae":
        return transformers.ViTMAEModel(transformers.ViTMAEConfig(**patches)), transformers.ViTImageProcessor(
            size=square
        )
    model = transformers.ViTModel(transformers.ViTConfig(**patches))
    processor = transformers.ViTImageProcessor(size=square, do_normalize=kind == "half")
    return model.half() if kind == "half" else model, processor


@pytest.mark.parametrize("kind", ["half", "unnormalized", "bgr", "mae", "clip"])
def test_a_hugging_face_model_gets_its_own_preprocessing(kind):
    model, processor = tiny_model(kind, pytest.importorskip("transformers"))
    model.save_pretrained("folder")
    processor.save_pretrained("folder")
    # Fine noise on tinted images shows both aliasing and swapped channels.
    images = (torch.rand(2, 3, 96, 120) * torch.tensor([255, 150, 60]).view(3, 1, 1)).byte()
    backbone, seen = load_backbone("hf/folder").freeze(), []
    backbone.body.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    features = backbone(images / 127.5 - 1)
    pixels = processor(list(images), return_tensors="pt")["pixel_values"]
    assert (seen[0] - pixels).abs().max() < 0.03
    model.float().eval().config.mask_ratio = 0.0
    output = model.get_image_features(pixel_values=pixels) if kind == "clip" else model(pixels)
    expected = output.last_hidden_state[:, 0] if kind == "mae" else getattr(output, "pooler_output", output)
    assert torch.cosine_similarity(features, expected).min() > 0.999
    assert torch.equal(features, backbone(images / 127.5 - 1))
    assert_rebuilt(backbone, "hf/folder")


@pytest.fixture
def hub(monkeypatch):
    """The paths that a mock of the hub, which has no model, was asked for."""
    constants, asked = pytest.importorskip("huggingface_hub.constants"), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": "hub"}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield asked
        server.shutdown()


def test_a_stored_model_needs_neither_the_hub_nor_the_backbones_folder(backbone, cli, hub):
    assert cli("train", *SMALL, *backbone, "model.project=4", "output_dir=run")[0] == 0
    name, images = backbone[0].partition("=")[2], torch.rand(2, 1, 8, 8)
    expected, stored = load_backbone(name, 28).freeze()(images), json.loads(Path("run/model.json").read_text())
    assert str(Path.cwd()) not in json.dumps(stored)

    def loaded(version, **model):
        changed = stored | {"format_version": version, "model": stored["model"] | model}
        plain = {key: value for key, value in changed.items() if key not in ("digest", "sha256")}
        Path("run/model.json").write_text(
            json.dumps(changed | {"digest": digest_of(changed)} if version > 1 else plain)
        )
        return load_model("run").module.backbone.body(images)

    assert torch.equal(loaded(1, architecture=None, source=str(Path("folder").resolve())), expected)
    shutil.rmtree("folder")
    remote = "hf/someone/model" if name == "hf/folder" else "timm/hf-hub:someone/model"
    assert torch.equal(loaded(2, name=remote), expected)
    for version, remedy in ((2, "lacks the architecture"), (1, "--allow-code")):
        with pytest.raises(UserError, match=remedy):
            loaded(version, name=remote, architecture=None)
    assert hub == []


@pytest.mark.parametrize("name", ["fbnetc_100", "test_vit"])
def test_a_timm_architecture_builds_the_pretrained_function(name):
    timm = pytest.importorskip("timm")
    arguments = {"img_size": 32, "depth": 1} if name == "test_vit" else {}
    timm.models.save_for_hf(
        timm.create_model(name, **arguments), "folder", model_args=arguments, safe_serialization=True
    )
    assert_rebuilt(load_backbone("timm/folder", 32), "timm/folder")


def assert_rebuilt(backbone, name):
    rebuilt, images = build_backbone(name, json.loads(json.dumps(backbone.architecture))), torch.rand(2, 3, 40, 48)
    rebuilt.load_state_dict(backbone.state_dict())
    torch.testing.assert_close(rebuilt.freeze()(images), backbone.freeze()(images))
