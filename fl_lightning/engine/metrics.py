"""The metrics of a classifier, and their names for the test set and for each site."""

from typing import Protocol

import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional import classification as metrics

from fl_lightning.engine.api.reporting import Metrics
from fl_lightning.engine.data.federated import FederatedData, Task
from fl_lightning.engine.data.samples import Samples
from fl_lightning.engine.processes import Processes


class Scorer(Protocol):
    """The evaluator, which is built on the functions here."""

    def score(self, weights: Tensor, samples: Samples, processes: Processes | None = None) -> dict[str, float]: ...


def example_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy for class ids (N,), and the mean binary cross-entropy for multi-label rows (N, L)."""
    if labels.ndim == 1:
        return F.cross_entropy(logits, labels, reduction="none")
    return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), reduction="none").mean(1)


def classification_metrics(
    logits: Tensor, labels: Tensor, *, medical: bool, task: Task | None = None
) -> dict[str, float]:
    # A diverged model predicts nothing; it must not stop the evaluation of the others.
    loss, logits, classes = example_losses(logits, labels).mean(), logits.nan_to_num(), logits.shape[1]
    if labels.ndim == 1:
        predicted, scores = logits.argmax(1), logits.softmax(1)
        accuracy = metrics.multiclass_accuracy(predicted, labels, classes, average="micro", validate_args=False)
        truth = F.one_hot(labels, classes)
    else:
        predicted, scores, truth = (logits > 0).long(), logits.sigmoid(), labels
        accuracy = metrics.binary_accuracy(predicted, labels)
    result = {"accuracy": float(accuracy), "loss": float(loss)}
    if not medical:
        return result
    # A site may lack a class, and a class that is absent has no recall and no AUC.
    present = [c for c in range(classes) if truth[:, c].any()]
    mixed = [c for c in present if not truth[:, c].all()]
    if labels.ndim == 1:
        recalls = list(metrics.multiclass_recall(predicted, labels, classes, average=None)[present])
    else:
        recalls = [metrics.multiclass_recall(predicted[:, c], labels[:, c], 2) for c in mixed]
    aucs = [metrics.binary_auroc(scores[:, c], truth[:, c]) for c in mixed]
    means = {"balanced_accuracy": recalls, "auc": aucs}
    return result | {name: float(sum(values) / len(values)) for name, values in means.items() if values}


def held_out_metrics(evaluator: Scorer, weights: Tensor, data: FederatedData, processes: Processes) -> Metrics:
    """The global model on the test set and, in the first process, on each client's own."""
    found: Metrics = {}
    if data.test is not None:
        found = {f"global/{name}": value for name, value in evaluator.score(weights, data.test, processes).items()}
    if processes.rank > 0:
        return found
    by_client = {client: evaluator.score(weights, test) for client, test in data.client_tests.items()}
    if data.site_names:
        for client, scores in by_client.items():
            found |= {f"site/{data.site_names[client]}/{name}": value for name, value in scores.items()}
    if accuracies := [scores["accuracy"] for scores in by_client.values() if "accuracy" in scores]:
        found["clients/mean_accuracy"] = sum(accuracies) / len(accuracies)
        found["clients/worst_accuracy"] = min(accuracies)
    return found
