"""What follows validation from round to round: a scheduler that watches it, and the best score so far."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MinMetric

from fl_lightning.callbacks import DPSGD, ClientDP
from fl_lightning.engine.data.loaders import as_federated
from helpers import Plain, fit, weights

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def loader(seed):
    generator = torch.Generator().manual_seed(seed)
    return DataLoader(TensorDataset(torch.randn(20, 64, generator=generator), torch.arange(20) % 10), 20)


def data(held_out=1, **changes):
    return replace(as_federated(loader(0), 1, 0, validation=loader(held_out)), **changes)


class Watchful(Plain):
    """Its scheduler waits for the loss to halve, which it never does."""

    def __init__(self, monitor="val_loss"):
        super().__init__(lr=0.4)
        self.monitor = monitor

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := super().training_step(batch, batch_idx))
        self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"])
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.5, min_lr=0.15)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": self.monitor}


@pytest.mark.parametrize("monitor", ["val_loss", "train_loss"])
def test_a_plateau_lowers_the_learning_rate_as_under_a_trainer_also_across_a_resume(monitor):
    Trainer(max_epochs=6, accelerator="cpu", **QUIET).fit(reference := Watchful(monitor), loader(0), loader(1))
    fit(module=Watchful(monitor), data=data(), rounds=2, checkpoint="last.ckpt")
    module, outcome = fit(module=Watchful(monitor), data=data(), rounds=6, resume="last.ckpt")
    assert [row["train/lr"] for row in outcome.history] == pytest.approx([0.4, 0.4, 0.4, 0.2, 0.2, 0.15])
    assert (weights(module) - weights(reference)).abs().max() < 1e-6


def last_rate(defence, **options):
    rates = []

    class Noted(Watchful):
        def optimizer_step(self, epoch, index, optimizer, closure):
            rates.append(optimizer.param_groups[0]["lr"])
            super().optimizer_step(epoch, index, optimizer, closure)

    fit(defence(noise_multiplier=1), module=Noted(), rounds=4, batch_size=20, **options)
    return rates[-1]


@pytest.mark.parametrize("defence", [DPSGD, ClientDP])
@pytest.mark.parametrize(("held_out", "is_public", "last"), [(1, False, 0.4), (1, True, 0.2), (0, True, 0.4)])
def test_under_a_guarantee_only_public_examples_steer_the_learning_rate(defence, held_out, is_public, last):
    assert last_rate(defence, data=data(held_out, held_out_is_public=is_public)) == pytest.approx(last)


def test_a_sites_own_model_which_has_no_noise_does_not_steer_the_learning_rate():
    assert last_rate(ClientDP, data=data(held_out_is_public=True), local=["bias"]) == 0.4


class Keeper(Plain):
    """Its score gets worse from round to round."""

    def __init__(self):
        super().__init__()
        self.lowest, self.best = MinMetric(), float("inf")

    def validation_step(self, batch, batch_idx):
        pass

    def on_validation_epoch_end(self):
        self.lowest(score := float(self.current_epoch + 1))
        self.best = min(self.best, score)
        self.log_dict({"in_metric": self.lowest.compute(), "in_attribute": self.best})


@pytest.mark.parametrize("is_private", [False, True])
def test_the_best_score_so_far_outlasts_a_resume(is_private):
    def run(**options):
        defences = [ClientDP(noise_multiplier=1)] * is_private
        return fit(*defences, module=Keeper(), data=data(), schedule="run", **options)[1].metrics

    run(rounds=2, checkpoint="last.ckpt")
    metrics = run(rounds=4, resume="last.ckpt")
    assert metrics["global/in_metric"] == 1
    assert metrics["global/in_attribute"] == 1
