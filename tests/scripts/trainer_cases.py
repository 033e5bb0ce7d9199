"""What must hold under a stock Trainer, in one process or, run as a script, in two."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Subset, TensorDataset

from fl_lightning import callbacks as c
from fl_lightning.errors import UserError
from helpers import Plain, digits, weights

DATA = digits(1, samples_per_client=256)
TRAIN, HELD_OUT = TensorDataset(*DATA.clients[0].whole()), TensorDataset(*DATA.test.whole())


class Validated(Plain):
    def validation_step(self, batch, batch_idx):
        self.log("val_accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())


def train(*callbacks, module=None, loader=None, validate=True, resume=None, epochs=3, devices=1, **options):
    module = module or Validated(lr=0.3)
    options = {"logger": False, "enable_checkpointing": False, "max_epochs": epochs} | options
    trainer = Trainer(
        callbacks=list(callbacks),
        accelerator="cpu",
        devices=devices,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    torch.manual_seed(1)
    loader = loader or DataLoader(TRAIN, batch_size=32 // devices, shuffle=True)
    trainer.fit(module, loader, DataLoader(HELD_OUT, batch_size=400) if validate else None, ckpt_path=resume)
    return trainer, weights(module)


def check_all(devices):
    def run(*callbacks, **options):
        return train(*callbacks, devices=devices, **options)

    plain = run()[1]
    trainer, attacked = run(c.Eavesdropper(), c.ImprintAttack(bins=1024), c.GradientInversion(iterations=2))
    assert torch.equal(attacked, plain)
    assert trainer.callbacks[0].outcome.metrics["imprint/recovered"] > 0.6
    assert run(c.DynamicQuantization(bits=8), epochs=6)[0].callback_metrics["val_accuracy"] > 0.7
    assert run(c.TrainerBridge(seed=0), c.DPSGD(noise_multiplier=1000))[0].callback_metrics["val_accuracy"] < 0.25
    assert (run(c.DPSGD(noise_multiplier=0, clip=1e6))[1] - plain).abs().max() < 1e-4

    def everything(*more, **options):
        callbacks = (
            c.DPSGD(noise_multiplier=0.01, clip=10),
            c.DynamicQuantization(),
            c.Eavesdropper(),
            c.ImprintAttack(rounds=[4]),
            *more,
        )
        loader = c.DPSGD.poisson(DataLoader(TRAIN, batch_size=32 // devices))
        return run(c.TrainerBridge(seed=0, private_checkpoints=True), *callbacks, loader=loader, **options)

    halfway = ModelCheckpoint(".", "after-{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    whole, expected = everything(halfway, epochs=4, enable_checkpointing=True)
    resumed, found = everything(epochs=4, resume="after-epoch=1.ckpt")
    assert torch.equal(found, expected)
    assert resumed.callbacks[0].history == whole.callbacks[0].history
    assert resumed.callback_metrics["imprint/leaks"] == 1 and resumed.callback_metrics["val_accuracy"] > 0.5

    # Noise from the operating system must still leave every process with the same model.
    trainer, noised = run(c.DPSGD(noise_multiplier=1), c.ClientDP(noise_multiplier=0.1), epochs=1)
    assert torch.equal(noised, trainer.strategy.broadcast(noised))
    return whole.callback_metrics["dp_sgd/epsilon"].item()


if __name__ == "__main__":
    epsilon = check_all(devices=2)
    # Each process has its own file: on a shared terminal their words would interleave.
    Path(f"epsilon-{torch.distributed.get_rank()}.txt").write_text(str(epsilon))
    own_split = Subset(TRAIN, range(torch.distributed.get_rank(), 200))
    with pytest.raises(UserError, match="split the training data differently"):
        train(c.DPSGD(noise_multiplier=1), loader=DataLoader(own_split, 16), devices=2)
    # A process that left while the other was still in the last collective would break its connection.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
