"""LPIPS (Zhang et al. 2018) on VGG, and the tiers that Noor's thesis reads it by."""

import functools
import logging
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models import VGG16_Weights

from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

TIERS = {"exact": 0.01, "largely_intact": 0.35, "partial": 0.50, "distorted": float("inf")}
"""Each tier's upper end."""
SMALLEST_SIDE = 16


class Lpips:
    """The perceptual distance between paired images in [0, 1]. It never runs on random weights, which rank wrongly."""

    def __init__(self, vgg16: Mapping[str, Tensor]) -> None:
        import lpips

        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            self.network = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False).eval()
        backbone = self.network.net
        backbone.load_state_dict({name: vgg16[f"features.{name.partition('.')[2]}"] for name in backbone.state_dict()})

    @torch.no_grad()
    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        pairs = zip(first.split(32), second.split(32), strict=True)
        return torch.cat([self.network(_fitted(a), _fitted(b), normalize=True).flatten() for a, b in pairs])


def _fitted(images: Tensor) -> Tensor:
    images = images.float().cpu()
    if images.shape[1] != 3:
        images = images.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    factor = -(-SMALLEST_SIDE // min(images.shape[2:]))
    return F.interpolate(images, scale_factor=factor) if factor > 1 else images


@functools.lru_cache(maxsize=2)
def load_lpips(weights: str | None = None) -> Lpips | None:
    """LPIPS with VGG16 weights from a file, from torchvision's cache, or, given `download`, from torchvision's host.

    Without a name and with nothing in the cache it says so once and returns None: the file is 528 MB.
    """
    published = VGG16_Weights.IMAGENET1K_V1
    path = Path(weights or Path(torch.hub.get_dir()) / "checkpoints" / Path(published.url).name).expanduser()
    if weights is None and not path.exists():
        log.info(
            "LPIPS is left out: this optional score of how alike two images look needs VGG16's weights."
            " To add it, set the attack's lpips_weights to their file, or to `download` (528 MB)."
        )
        return None
    try:
        if weights == "download":
            return Lpips(published.get_state_dict(check_hash=True, weights_only=True))
        return Lpips(torch.load(path, map_location="cpu", weights_only=True))
    except (OSError, RuntimeError, KeyError, TypeError, IndexError, EOFError, pickle.UnpicklingError) as error:
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise UserError(f"lpips_weights: {path} does not give torchvision's VGG16 weights: {cause}") from error


def tier_shares(distances: Tensor) -> dict[str, float]:
    """The share of these LPIPS distances in each of `TIERS`."""
    tiers = torch.bucketize(distances, torch.tensor(list(TIERS.values())), right=True)
    return {name: float((tiers == index).double().mean()) for index, name in enumerate(TIERS)}
