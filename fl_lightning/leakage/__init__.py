"""Scores reconstructions against the images that they came from. Images are (N, C, H, W) in [0, 1].

Example:
    scores = score_reconstructions(originals, candidates, unrelated=other_images)
    print(scores.means()["recovered"])
"""

from fl_lightning.leakage.matching import Crowd, match, psnr, ssim
from fl_lightning.leakage.perceptual import TIERS, Lpips, load_lpips, tier_shares
from fl_lightning.leakage.pictures import comparison_grid, to_picture
from fl_lightning.leakage.scores import RECOVERED_DB, Reconstructions, Scores, score_reconstructions

__all__ = [
    "RECOVERED_DB",
    "TIERS",
    "Crowd",
    "Lpips",
    "Reconstructions",
    "Scores",
    "comparison_grid",
    "load_lpips",
    "match",
    "psnr",
    "score_reconstructions",
    "ssim",
    "tier_shares",
    "to_picture",
]
