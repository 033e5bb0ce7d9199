import math

import pytest

from fl_lightning.app.config.files import load_layers, merged
from fl_lightning.app.config.schema import Config
from fl_lightning.app.search.runs import Job, perform
from fl_lightning.app.search.spending import totals
from fl_lightning.privacy.profile import GaussianProfile
from helpers import SMALL


def test_runs_with_their_own_noise_compose_to_the_closed_form():
    options = *SMALL, "client.steps=1", "client.batch_size=16", "callbacks.dp_sgd.noise_multiplier=4"
    config = Config.from_dict(merged(load_layers([], options))).as_dict()
    made = [perform(Job(config, None, draw)) for draw in range(3)]
    (total,) = totals(run.ledger for run in made)
    assert len({run.metrics["global/loss"] for run in made}) == 3
    assert (total["runs"], total["unit"], total["against"]) == (3, "record", "server")
    assert total["epsilon"] == pytest.approx(GaussianProfile(math.sqrt(3 * 2) / 4).epsilon(1e-5), rel=1e-3)
