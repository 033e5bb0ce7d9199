"""Pretrained feature extractors from timm and Hugging Face."""

import hashlib
import inspect
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from fl_lightning.errors import UserError

HUBS = ("timm", "hf")


class Backbone(nn.Module):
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
    ) -> None:
        super().__init__()
        self.body = body
        self.size, self.shortest_side, self.interpolation, self.bgr = size, shortest_side, interpolation, bgr
        self.frozen = False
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

    def freeze(self) -> Self:
        """Keeps the weights and the normalization statistics as they were published."""
        self.frozen = True
        return self.requires_grad_(False).eval()

    @property
    def is_constant(self) -> bool:
        """Spares a privacy guarantee the work of watching a frozen backbone's weights."""
        return self.frozen

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def fingerprint(self) -> str:
        """Names the function that this backbone computes, so that cached features cannot go stale."""
        steps = (self.size, self.shortest_side, self.interpolation, self.bgr, self.mean.tolist(), self.std.tolist())
        digest = hashlib.sha256(str(steps).encode())
        for parameter in self.body.parameters():
            digest.update(parameter.detach().float().cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()[:20]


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
    try:
        return _from_timm(source, size) if hub == "timm" else _from_transformers(source, size)
    except ImportError as error:
        raise UserError(f"model '{name}' needs an extra: pip install '.[{hub}]' in the checkout ({error})") from error
    except (OSError, RuntimeError, ValueError, KeyError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot load model '{name}' from the hub or as a folder: {cause}") from error


def setting_that_runs_code(name: str) -> str | None:
    """A key in an `hf/` model's configuration that names code to fetch or to import. Weights never run any."""
    hub, _, source = name.partition("/")
    if hub != "hf":
        return None
    try:
        from transformers import PretrainedConfig

        settings = json.dumps(PretrainedConfig.get_config_dict(source)[0])
    except (ImportError, OSError, ValueError) as error:
        raise UserError(f"cannot read the configuration of model '{name}', with the extra hf: {error}") from error
    found = re.search(r'"(auto_map|quantization_config|\w*_implementation\w*(?=": (?!null|"eager"|"sdpa")))"', settings)
    return found[1] if found else None


def _from_timm(source: str, size: int | None) -> Backbone:
    import timm

    body = timm.create_model(f"local-dir:{source}" if Path(source).is_dir() else source, pretrained=True, num_classes=0)
    published = timm.data.resolve_model_data_config(body)
    side = published["input_size"][-1]
    return Backbone(
        body.float(),
        size=size or side,
        mean=published["mean"],
        std=published["std"],
        shortest_side=None if size else max(int(side / published["crop_pct"]), side),
        interpolation="bilinear" if published["interpolation"] == "bilinear" else "bicubic",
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
    )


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
