"""DP-SGD, quantization and two attacks on an ordinary LightningModule under a stock Trainer."""

import warnings

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from fl_lightning.callbacks import DPSGD, DynamicQuantization, Eavesdropper, ImprintAttack

# Lightning gives these two for any Trainer. Data in memory needs no workers, and the second is about its own code.
warnings.filterwarnings("ignore", ".*does not have many workers")
warnings.filterwarnings("ignore", ".*LeafSpec", module="lightning")


class Digits(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(images)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        self.log("val_accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1.0)


digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None]
train, validation = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.75, 0.25])

dp = DPSGD(target_epsilon=8, clip=1.0)
callbacks = [dp, DynamicQuantization(bits=8), Eavesdropper(), ImprintAttack()]
trainer = L.Trainer(max_epochs=10, callbacks=callbacks, logger=CSVLogger("."), log_every_n_steps=10)
trainer.fit(Digits(), DPSGD.poisson(DataLoader(train, batch_size=64)), DataLoader(validation, batch_size=256))
print(f"accuracy {trainer.callback_metrics['val_accuracy']:.3f} at epsilon {dp.epsilon:.2f}")
