"""The default client: any network, trained by its task's loss."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning.engine.data.batches import all_inputs_of, labels_of
from fl_lightning.engine.lightning_classes import only_under_a_trainer
from fl_lightning.engine.outputs import Readout
from fl_lightning.errors import UserError
from fl_lightning.models.extractor import Extractor
from fl_lightning.tasks import Classification, Multilabel, Objective


class Classifier(LightningModule):
    """Trains `network` by its task's loss: by default cross-entropy, binary where the labels are multi-label rows.

    Args:
        network: Gives the logits, or whatever outputs `task` takes.
        task: The objective.
        backbone: Images or texts pass through it first. A batch may hold its cached features instead.
        optimizer: A new one is built in each round.
        lr: By default 0.1 for SGD, and 0.001 otherwise.
        momentum: Of SGD.
        weight_decay: Of any optimizer.
        class_weights: Multiplies each example's loss by its class's, where no `task` is given.
    """

    readout = Readout()
    """Its outputs are those of `forward`, which needs no check."""
    hands_inputs_to = "network"
    """The submodule whose `forward` says which parts of a batch are inputs."""

    def __init__(
        self,
        network: nn.Module,
        *,
        task: Objective | None = None,
        backbone: Extractor | None = None,
        optimizer: Literal["sgd", "adam", "adamw"] = "sgd",
        lr: float | None = None,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        class_weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.network = network
        self.task = task or (None if class_weights is None else Classification(class_weights=tuple(class_weights)))
        self.offsets = nn.Parameter(torch.zeros(task.offsets)) if task and task.offsets else None
        self.optimizer_class = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[optimizer]
        self.optimizer_options = {"lr": (0.1 if optimizer == "sgd" else 1e-3) if lr is None else lr}
        self.optimizer_options |= {"weight_decay": weight_decay} | (
            {"momentum": momentum} if optimizer == "sgd" else {}
        )

    def forward(self, inputs: Tensor, *more: Any) -> Tensor:
        if self.backbone is not None and self.backbone.takes(inputs):
            inputs = self.backbone(inputs)
        head = self.network(inputs, *more)
        return head if self.task is None else self.task.from_head(head, self.offsets)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        objective, outputs, labels = self._answered(batch)
        loss = objective.loss(outputs, labels)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    @only_under_a_trainer
    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Logs `val_loss` and, for classes, `val_accuracy`."""
        objective, outputs, labels = self._answered(batch)
        scores = {"val_loss": objective.loss(outputs, labels)}
        if isinstance(objective, Classification):
            scores["val_accuracy"] = (objective.decisions(outputs) == labels).float().mean()
        self.log_dict(scores, prog_bar=True, batch_size=len(labels), sync_dist=True)

    def _answered(self, batch: Any) -> tuple[Objective, Tensor, Tensor]:
        """The objective, with the outputs and the labels in the shapes that it takes."""
        outputs, labels = self(*all_inputs_of(batch).values()), labels_of(batch)
        assert labels is not None, "a classifier's batch needs labels"
        objective = self.task or (Multilabel() if labels.ndim == 2 and labels.shape[1] > 1 else Classification())
        if (pair := objective.aligned(outputs, labels)) is None:
            raise UserError(
                f"the network's outputs have the shape {tuple(outputs.shape)}, which does not fit the labels'"
                f" {tuple(labels.shape)} for {type(objective).__name__}; is data.task right?"
            )
        return objective, *pair

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        # Under mixed precision Lightning cannot clip the gradients of a fused optimizer.
        fused = not getattr(self._trainer, "gradient_clip_val", None)
        optimizer = self.optimizer_class(trained, **self.optimizer_options, fused=fused)
        if self.optimizer_options.get("momentum"):
            # Fused SGD leaves its buffers uninitialized if fp16 overflows in the first step.
            for parameter in trained:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
