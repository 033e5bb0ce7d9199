"""Counts the examples, the people and the classes of the sets that a model is scored on."""

import torch

from fl_lightning.app.config.schema import Config
from fl_lightning.app.reports.quality import HeldOut
from fl_lightning.engine.data.batches import BatchParts, labels_of
from fl_lightning.engine.data.federated import FederatedData
from fl_lightning.engine.data.samples import ArraySamples, Samples

MOST_CLASSES = 100_000
"""Whole numbers beyond this are quantities, and no class ids."""


def held_out_sets(config: Config, data: FederatedData) -> dict[str, HeldOut]:
    """The test set under `global`, and each named site's under `site/NAME`."""
    test, by_client = data.whole_test or data.test, data.client_tests | data.whole_client_tests
    sets = {} if test is None else {"global": test}
    sets |= {f"site/{data.site_names[client]}": by_client[client] for client in by_client if data.site_names}
    with BatchParts(config.client.batch_inputs, config.client.batch_labels).applied():
        return {prefix: _described(samples) for prefix, samples in sets.items()}


def _described(samples: Samples) -> HeldOut:
    people = len(samples) if samples.patients is None else len(samples.patients.unique())
    parts = [samples.labels] if isinstance(samples, ArraySamples) else map(labels_of, samples.batches(256))
    found = []
    for labels in parts:
        if labels is None or not labels.ndim or labels.numel() != len(labels) or (labels != labels.long()).any():
            return HeldOut(len(samples), people)
        found.append(labels.cpu().long().flatten())
    ids = torch.cat(found)
    is_class = ids.min() >= 0 and ids.max() < MOST_CLASSES
    return HeldOut(len(samples), people, tuple(ids.bincount().tolist()) if is_class else ())
