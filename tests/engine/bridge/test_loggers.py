import logging
from pathlib import Path

import pytest
import wandb
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from strangers import quiet_trainer

from fl_lightning import TrainerBridge, callbacks as c
from fl_lightning.datamodules import NamedDataModule
from helpers import classifier, rows, wandb_history


@pytest.mark.parametrize("asked", [False, True])
def test_under_a_guarantee_wandb_gets_pictures_and_figures_without_noise_only_when_asked(asked, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("lightning"), "propagate", True)
    loggers = [CSVLogger("csv", version=0, name=""), WandbLogger(save_dir=Path.cwd(), mode="offline")]
    bridge = TrainerBridge(upload_private_images=asked, upload_private_metrics=asked)
    attacked = c.DPSGD(noise_multiplier=1), c.ImprintAttack(attacker="paper")
    loader = c.DPSGD.poisson(NamedDataModule(train_samples=200).train_dataloader())
    quiet_trainer(bridge, *attacked, max_epochs=1, logger=loggers).fit(classifier(), loader)
    wandb.finish()
    sent = {name for row in wandb_history(".") for name in row}
    assert "dp_sgd/epsilon" in sent
    assert ("imprint/recovered" in sent) == asked
    assert bool(list(Path("wandb").rglob("*.png"))) == asked
    assert ("almost exactly" in caplog.text) == asked
    assert "imprint/recovered" in rows("csv/version_0")[0]
    assert Path("media/imprint_client_0_round_1.png").exists() != asked
