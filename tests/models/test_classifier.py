import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from fl_lightning import Federation
from fl_lightning.models import Classifier

INPUTS, LABELS = torch.randn(10, 4, generator=torch.Generator().manual_seed(0)), torch.arange(10) % 3


def loader():
    return DataLoader(TensorDataset(INPUTS, LABELS), batch_size=4)


def test_a_trainer_validates_it():
    module = Classifier(torch.nn.Linear(4, 3))
    (scores,) = L.Trainer(logger=False, enable_progress_bar=False).validate(module, loader(), verbose=False)
    logits = module(INPUTS).detach()
    loss, accuracy = F.cross_entropy(logits, LABELS), (logits.argmax(1) == LABELS).float().mean()
    assert scores == pytest.approx({"val_loss": loss.item(), "val_accuracy": accuracy.item()})


def test_a_federation_does_not_score_it_twice():
    outcome = Federation(rounds=1, clients=2).fit(Classifier(torch.nn.Linear(4, 3)), loader(), loader())
    assert "global/accuracy" in outcome.metrics
    assert "global/val_accuracy" not in outcome.metrics
