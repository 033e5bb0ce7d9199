"""Pretrained feature extractors from timm and Hugging Face."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from fl_lightning.errors import UserError
from fl_lightning.models.extractor import Extractor, digest_of_weights

HUBS = ("timm", "hf")
IMAGES_PER_PASS = 8
UNSTORED = ("_name_or_path", "id2label", "label2id")
"""What a Hugging Face configuration says about its maker's folders, and about a head that is not used."""


class Backbone(Extractor):
    """Maps images in [-1, 1], grey or colour and of any size, to feature vectors of unit length.

    Unit length bounds what one image can do to a linear head, which is what a small clip needs.

    Args:
        body: Takes normalized images, and gives features.
        size: The side of the images that it takes.
        mean: Of each channel, on a scale from 0 to 1.
        std: Likewise.
        shortest_side: Images are resized to this, keeping their shape, and their centre is cut out. None: the whole
            image is resized to `size`.
        interpolation: `bicubic` or `bilinear`.
        bgr: Whether the body takes blue first.
        body_settings: What builds the body anew, in plain values.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        body: nn.Module,
        *,
        size: int,
        mean: Sequence[float],
        std: Sequence[float],
        shortest_side: int | None = None,
        interpolation: str = "bicubic",
        bgr: bool = False,
        body_settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(body)
        self.size, self.shortest_side, self.interpolation, self.bgr = size, shortest_side, interpolation, bgr
        steps = {"size": size, "shortest_side": shortest_side, "interpolation": interpolation, "bgr": bgr}
        self.architecture = body_settings and {"body": body_settings, "mean": mean, "std": std, **steps}
        """What `build_backbone` takes."""
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        pixels = (self._resized((images + 1) / 2) - self.mean) / self.std
        return F.normalize(self.body(pixels.flip(1) if self.bgr else pixels).flatten(1), dim=1)

    def _resized(self, images: Tensor) -> Tensor:
        sides = images.shape[2:]
        if self.shortest_side is None:
            return F.interpolate(images, (self.size,) * 2, mode=self.interpolation, antialias=max(sides) > self.size)
        height, width = (side * self.shortest_side // min(sides) for side in sides)
        resized = F.interpolate(images, (height, width), mode=self.interpolation, antialias=True)
        top, left = (height - self.size) // 2, (width - self.size) // 2
        return resized[..., top : top + self.size, left : left + self.size]

    def takes(self, inputs: Tensor) -> bool:
        return inputs.ndim == 4

    def passes(self, inputs: Tensor) -> Iterator[Tensor]:
        return (self(part.to(self.mean)) for part in inputs.split(IMAGES_PER_PASS))

    def fingerprint(self) -> str:
        steps = (self.size, self.shortest_side, self.interpolation, self.bgr, self.mean.tolist(), self.std.tolist())
        return digest_of_weights(self.body.parameters(), steps)


class _PooledOutput(nn.Module):
    def __init__(self, model: Any, *, pooled: bool) -> None:
        super().__init__()
        self.model = model
        self.pooled = pooled

    def forward(self, pixels: Tensor) -> Tensor:
        # A model of images and text, such as CLIP, has a tower and a projection for each.
        if hasattr(self.model, "get_image_features"):
            features = self.model.get_image_features(pixel_values=pixels)
            return getattr(features, "pooler_output", features)
        output = self.model(pixel_values=pixels, **self._unmasked(pixels))
        if self.pooled and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output
        hidden = output.last_hidden_state
        return hidden.mean((2, 3)) if hidden.ndim == 4 else hidden[:, 0]

    def _unmasked(self, pixels: Tensor) -> dict[str, Tensor]:
        """A masked autoencoder shuffles its patches by random noise, unless it is given some that is in order."""
        if "noise" not in inspect.signature(self.model.forward).parameters:
            return {}
        patches = (pixels.shape[-1] // self.model.config.patch_size) ** 2
        return {"noise": torch.arange(patches, device=pixels.device).expand(len(pixels), -1)}


def load_backbone(name: str, size: int | None = None) -> Backbone:
    """Loads `timm/NAME` or `hf/NAME`, where NAME is a model on the hub or a local folder.

    Images get the model's own preprocessing. With a `size`, the whole image is resized to it, and nothing is cut off.
    """
    hub, _, source = name.partition("/")
    with explained(name, "from the hub or as a folder"):
        return _from_timm(source, size) if hub == "timm" else _from_transformers(source, size)


def build_backbone(name: str, architecture: Mapping[str, Any]) -> Backbone:
    """A backbone without its weights, from a `Backbone.architecture` alone."""
    steps = dict(architecture)
    with offline(name), explained(name, "from its stored architecture"):
        build = _timm_body if name.startswith("timm/") else _transformers_body
        return Backbone(build(**steps.pop("body")), **steps, body_settings=architecture["body"])


@contextmanager
def offline(name: str) -> Iterator[None]:
    """Keeps both libraries from the hub. A configuration may name further models, which they would look up."""
    with explained(name, "offline"):
        from huggingface_hub import constants

    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def setting_that_runs_code(name: str, architecture: Mapping[str, Any] | None) -> str | None:
    """A key in an `hf/` model's configuration that names code to fetch or to import. Weights never run any."""
    hub, _, source = name.partition("/")
    if hub != "hf":
        return None
    with explained(name, "from the hub or as a folder"):
        from transformers import PretrainedConfig

        settings = json.dumps(architecture or PretrainedConfig.get_config_dict(source)[0])
    found = re.search(r'"(auto_map|quantization_config|\w*_implementation\w*(?=": (?!null|"eager"|"sdpa")))"', settings)
    return found[1] if found else None


@contextmanager
def explained(name: str, how: str) -> Iterator[None]:
    """Turns what the hubs' libraries raise into one line that names the model."""
    try:
        yield
    except UserError:
        raise
    except ImportError as error:
        extra = name.partition("/")[0]
        raise UserError(
            f"model '{name}' needs an extra: pip install -e '.[{extra}]' in the checkout ({error})"
        ) from error
    except (AssertionError, AttributeError, OSError, RuntimeError, TypeError, ValueError, KeyError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot load model '{name}' {how}: {cause}") from error


def _timm_body(name: str, arguments: dict[str, Any], inputs: dict[str, Any], eps: float | None) -> nn.Module:
    import timm

    # `create_model` would also take a repository or a file of weights.
    body = timm.models.model_entrypoint(name)(pretrained=False, pretrained_cfg=inputs, **arguments | {"num_classes": 0})
    for layer in _batch_norms(body) if eps else ():
        layer.eps = eps
    return body


def _timm_settings(source: str, body: Any) -> dict[str, Any]:
    from timm.models import _hub, parse_model_name

    scheme, place = parse_model_name(source)
    read = _hub.load_model_config_from_path if scheme == "local-dir" else _hub.load_model_config_from_hf
    _, name, arguments = read(place) if scheme else (None, place.partition(".")[0], {})
    # A few models get another epsilon along with their pretrained weights.
    epsilons = {layer.eps for layer in _batch_norms(body)}
    return {
        "name": name,
        "arguments": arguments,
        "inputs": {key: body.pretrained_cfg[key] for key in ("input_size", "fixed_input_size")},
        "eps": epsilons.pop() if len(epsilons) == 1 else None,
    }


def _batch_norms(body: nn.Module) -> list[Any]:
    return [layer for layer in body.modules() if isinstance(layer, nn.BatchNorm2d)]


def _transformers_body(config: dict[str, Any], pooled: bool) -> nn.Module:
    from transformers import CONFIG_MAPPING, AutoModel

    model = AutoModel.from_config(CONFIG_MAPPING[config["model_type"]].from_dict(config), trust_remote_code=False)
    return _PooledOutput(model.float(), pooled=pooled)


def _from_timm(source: str, size: int | None) -> Backbone:
    import timm

    source = f"local-dir:{source}" if Path(source).is_dir() else source
    body = timm.create_model(source, pretrained=True, num_classes=0)
    published = timm.data.resolve_model_data_config(body)
    side = published["input_size"][-1]
    return Backbone(
        body.float(),
        size=size or side,
        mean=published["mean"],
        std=published["std"],
        shortest_side=None if size else max(int(side / published["crop_pct"]), side),
        interpolation="bilinear" if published["interpolation"] == "bilinear" else "bicubic",
        body_settings=_timm_settings(source, body),
    )


def _from_transformers(source: str, size: int | None) -> Backbone:
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    model, loading = AutoModel.from_pretrained(source, trust_remote_code=False, output_loading_info=True)
    if hasattr(model.config, "mask_ratio"):
        model.config.mask_ratio = 0.0
    side, shortest_side = _published_sides(processor)
    normalizes = getattr(processor, "do_normalize", False) and getattr(processor, "image_mean", None) is not None
    mean, std = (processor.image_mean, processor.image_std) if normalizes else (0.0, 1.0)
    # The processor takes bytes, and its mean and spread are for the scale that it brings them to.
    top = 255 * (processor.rescale_factor if getattr(processor, "do_rescale", False) else 1)
    # A classifier's checkpoint has no pooler, and transformers would fill one in at random.
    pooled = not any("pooler" in key for key in loading["missing_keys"])
    return Backbone(
        _PooledOutput(model.float(), pooled=pooled),
        size=size or side,
        mean=(torch.tensor(mean).expand(3) / top).tolist(),
        std=(torch.tensor(std).expand(3) / top).tolist(),
        shortest_side=None if size else shortest_side,
        interpolation="bilinear" if getattr(processor, "resample", None) == Image.Resampling.BILINEAR else "bicubic",
        bgr=bool(getattr(processor, "do_flip_channel_order", False)),
        body_settings={"config": stored_config(model.config), "pooled": pooled},
    )


def stored_config(config: Any) -> dict[str, Any]:
    """A Hugging Face configuration in plain values."""
    return json.loads(config.to_json_string(use_diff=False), object_hook=_without_unstored)


def _without_unstored(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in UNSTORED}


def _published_sides(processor: Any) -> tuple[int, int | None]:
    """The side that the model takes and, if the processor cuts that from the centre, the side that it resizes to."""
    resized = dict(processor.size)
    side = resized.get("shortest_edge") or resized["height"]
    if getattr(processor, "do_center_crop", False):
        cropped = dict(processor.crop_size)["height"]
        return cropped, max(side, cropped)
    # ConvNeXt's processor, which ResNet shares, cuts only below 384 px.
    if getattr(processor, "crop_pct", None) and side < 384:
        return side, int(side / processor.crop_pct)
    return side, side if resized.get("shortest_edge") else None
