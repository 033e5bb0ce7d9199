"""The default client: a classifier around any network."""

from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning.engine.data.batches import inputs_of, labels_of
from fl_lightning.engine.evaluation import example_losses
from fl_lightning.models.backbones import Backbone


class Classifier(LightningModule):
    """Trains `network` by cross-entropy, or by binary cross-entropy where the labels are multi-label rows.

    With a `backbone`, images pass through it first. A batch of flat rows is taken as its cached features.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        backbone: Backbone | None = None,
        optimizer: Literal["sgd", "adam", "adamw"] = "sgd",
        lr: float | None = None,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.network = network
        self.optimizer_class = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[optimizer]
        self.optimizer_options = {"lr": (0.1 if optimizer == "sgd" else 1e-3) if lr is None else lr}
        self.optimizer_options |= {"weight_decay": weight_decay} | (
            {"momentum": momentum} if optimizer == "sgd" else {}
        )

    def forward(self, inputs: Tensor) -> Tensor:
        if self.backbone is not None and inputs.ndim == 4:
            inputs = self.backbone(inputs)
        return self.network(inputs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, labels = inputs_of(batch), labels_of(batch)
        assert labels is not None, "a classifier's batch needs labels"
        loss = example_losses(self(inputs), labels.squeeze(1) if labels.ndim == 2 else labels).mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return self.optimizer_class(trained, **self.optimizer_options, fused=True)

    def plain_network(self) -> nn.Module | None:
        """The network, if training is nothing but its cross-entropy: the engine may then take faster routes."""
        trains_backbone = self.backbone is not None and not self.backbone.frozen
        return self.network if type(self) is Classifier and not trains_backbone else None
