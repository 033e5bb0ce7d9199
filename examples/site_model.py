"""Your own model, for `site_folders.yaml`. Nothing in it knows about the federation."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class SiteModel(L.LightningModule):
    def __init__(self, classes: int, width: int = 16) -> None:
        super().__init__()
        features = [nn.Conv2d(1, width, 3, padding=1), nn.GroupNorm(4, width), nn.ReLU(), nn.AdaptiveAvgPool2d(4)]
        self.net = nn.Sequential(*features, nn.Flatten(), nn.Linear(16 * width, classes))

    def forward(self, images: Tensor) -> Tensor:
        # Grey and colour folders both work.
        return self.net(images.mean(1, keepdim=True))

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)
