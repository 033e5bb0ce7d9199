"""Pretrained feature extractors from timm and Hugging Face."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_lightning.errors import UserError

HUBS = ("timm", "hf")


class Backbone(nn.Module):
    """Maps images in [-1, 1], grey or colour and of any size, to feature vectors of unit length.

    Unit length bounds what one image can do to a linear head, which is what a small clip needs.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, body: nn.Module, *, size: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.body = body
        self.size = size
        self.frozen = False
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        resized = F.interpolate((images + 1) / 2, size=(self.size, self.size), mode="bicubic")
        output = self.body((resized - self.mean) / self.std)
        return F.normalize(output.flatten(1), dim=1)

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
        digest = hashlib.sha256(f"{self.size} {self.mean.tolist()} {self.std.tolist()}".encode())
        for parameter in self.body.parameters():
            digest.update(parameter.detach().float().cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()[:20]


class _PooledOutput(nn.Module):
    def __init__(self, model: nn.Module, *, pooled: bool) -> None:
        super().__init__()
        self.model = model
        self.pooled = pooled

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model(pixel_values=pixels)
        return output.pooler_output if self.pooled else output.last_hidden_state[:, 0]


def load_backbone(name: str, size: int | None = None) -> Backbone:
    """Loads `timm/NAME` or `hf/NAME`, where NAME is a model on the hub or a local folder."""
    hub, _, source = name.partition("/")
    try:
        return _from_timm(source, size) if hub == "timm" else _from_transformers(source, size)
    except ImportError as error:
        raise UserError(f"model '{name}' needs an extra: pip install '.[{hub}]' in the checkout ({error})") from error
    except (OSError, RuntimeError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"cannot load model '{name}' from the hub or as a folder: {cause}") from error


def _from_timm(source: str, size: int | None) -> Backbone:
    import timm

    body = timm.create_model(f"local-dir:{source}" if Path(source).is_dir() else source, pretrained=True, num_classes=0)
    published = timm.data.resolve_model_data_config(body)
    return Backbone(body, size=size or published["input_size"][-1], mean=published["mean"], std=published["std"])


def _from_transformers(source: str, size: int | None) -> Backbone:
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    model, loading = AutoModel.from_pretrained(source, trust_remote_code=False, output_loading_info=True)
    published = dict(getattr(processor, "crop_size", None) or processor.size)
    # A classifier's checkpoint has no pooler, and transformers would fill one in at random.
    pooled = not any("pooler" in key for key in loading["missing_keys"])
    return Backbone(
        _PooledOutput(model, pooled=pooled),
        size=size or published.get("height") or published["shortest_edge"],
        mean=processor.image_mean,
        std=processor.image_std,
    )
