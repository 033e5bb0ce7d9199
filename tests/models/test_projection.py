from dataclasses import replace

import pytest
import torch
from sklearn.decomposition import PCA

from fl_lightning import load_model
from fl_lightning.app.cli import main
from fl_lightning.errors import UserError
from fl_lightning.models import Projection
from fl_lightning.models.projection import ProjectedBackbone, project_features
from fl_lightning.models.scattering import Scattering
from helpers import SMALL, digits, summary


def features(count):
    torch.manual_seed(count)
    return torch.randn(count, 12) * torch.arange(1, 13) + 5


def test_it_is_a_half_whitened_pca_at_unit_length():
    public, private = features(200), features(7)
    pca = PCA(4).fit(public.double())
    expected = torch.nn.functional.normalize(
        torch.tensor(pca.transform(private.double()) / pca.explained_variance_**0.25)
    )
    assert torch.allclose(Projection(12, 4).fit(public)(private).double(), expected, atol=1e-5)


def test_no_directions_means_centring_alone():
    public = features(50)
    assert torch.allclose(
        Projection(12, 0).fit(public)(public), torch.nn.functional.normalize(public - public.mean(0)), atol=1e-6
    )


def test_more_directions_than_the_public_data_spans_are_refused():
    with pytest.raises(UserError, match="5 public examples span 4"):
        Projection(12, 8).fit(features(5))


def test_a_run_sends_only_the_small_head_and_stores_the_projection(tmp_path):
    model = "model.name=scattering", "model.input_size=8", "model.project=16", f"model.feature_cache={tmp_path}/cache"
    assert not main(["train", *SMALL, *model, "client.lr=5", "federation.rounds=5", f"output_dir={tmp_path}/run"])
    result = summary(tmp_path / "run")
    assert result["comm/uplink_bytes"] == 25 * 4 * (16 + 1) * 10
    assert result["global/accuracy"] > 0.6
    stored = load_model(tmp_path / "run").module
    assert stored.backbone.projection.centre.any()
    assert stored(torch.zeros(1, 1, 8, 8)).shape == (1, 10)


def test_held_out_examples_that_are_trained_on_are_not_public():
    data = digits()
    backbone = ProjectedBackbone(Scattering(8), Projection(324, 4))
    with pytest.raises(UserError, match="training examples too"):
        project_features(backbone, replace(data, public=data.clients[2].head(100)))
