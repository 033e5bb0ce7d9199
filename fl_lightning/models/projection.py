"""Centres frozen features and keeps their leading directions, so that a head has few weights for noise to hit."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_lightning.engine.data.batches import inputs_of
from fl_lightning.engine.data.copies import storage_ids
from fl_lightning.engine.data.federated import MIN_PUBLIC, FederatedData
from fl_lightning.errors import UserError
from fl_lightning.models.backbones import Backbone
from fl_lightning.models.feature_cache import IMAGES_PER_PASS

WHITENING = 0.25
"""Each direction is divided by its variance to this power: halfway to equal spreads, which would blow up the least."""


class Projection(nn.Module):
    """Subtracts the mean feature, projects on the leading principal directions, and scales to unit length.

    Fit it on public data only: what it learns gets no noise. Its weights are frozen, so they stay out of the messages.

    Args:
        features: The length of a feature vector.
        directions: How many to keep. 0: centre only.

    Example:
        projection = Projection(384, 16).fit(backbone(public_images))
        model = nn.Sequential(backbone, projection, nn.Linear(16, 10))
    """

    def __init__(self, features: int, directions: int) -> None:
        super().__init__()
        if directions > features:
            raise UserError(f"cannot project on {directions} directions: there are only {features} features")
        self.out_features = directions or features
        self.centre = nn.Parameter(torch.zeros(features), requires_grad=False)
        self.axes = nn.Parameter(torch.eye(features, directions), requires_grad=False) if directions else None

    @torch.no_grad()
    def fit(self, public: Tensor) -> "Projection":
        """Takes the mean and the directions from public features, one example a row."""
        public = public.cpu().double()
        self.centre.copy_(public.mean(0))
        if self.axes is not None:
            _, spreads, axes = torch.linalg.svd(public - public.mean(0), full_matrices=False)
            kept, rank = self.out_features, int((spreads > 1e-6 * spreads[0]).sum())
            if rank < kept:
                raise UserError(f"cannot project on {kept} directions: the {len(public)} public examples span {rank}")
            # A direction's sign is arbitrary, and must be the same wherever a run is resumed.
            signs = axes[:kept].gather(1, axes[:kept].abs().argmax(1, keepdim=True)).sign()
            self.axes.copy_((axes[:kept] * signs).T / (spreads[:kept] / spreads[0]) ** (2 * WHITENING))
        return self

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            centred = features.to(self.centre) - self.centre
            return F.normalize(centred if self.axes is None else centred @ self.axes, dim=1)


class ProjectedBackbone(Backbone):
    """A frozen backbone, followed by a projection."""

    def __init__(self, body: Backbone, projection: Projection) -> None:
        super().__init__(body, size=body.size, mean=[0.0], std=[1.0])
        self.projection = projection
        self.freeze()

    def forward(self, images: Tensor) -> Tensor:
        return self.projection(self.body(images))


@torch.no_grad()
def project_features(backbone: ProjectedBackbone, data: FederatedData) -> None:
    """Fits the projection on the public split, and applies it to the features that the data has cached."""
    if data.public is None:
        raise UserError(
            f"model.project is fitted on a public split of at least {MIN_PUBLIC} examples, and the validation and test"
            " data are too small to give one: add held-out data"
        )
    public_ids = storage_ids(data.public)
    if any(np.isin(storage_ids(client), public_ids).any() for client in data.clients):
        raise UserError(
            "model.project is fitted without noise on held-out examples, but some of those are training examples too;"
            " keep the validation and test sets apart from the training set"
        )
    device = backbone.projection.centre.device
    public = inputs_of(data.public.whole()).to(backbone.mean)
    if public.ndim == 4:
        public = torch.cat([backbone.body(images) for images in public.split(IMAGES_PER_PASS)])
    backbone.projection.fit(public)
    for arrays in data.arrays():
        if arrays.features is not None:
            arrays.features = torch.cat(
                [backbone.projection(part.to(device)).cpu() for part in arrays.features.split(4096)]
            )
