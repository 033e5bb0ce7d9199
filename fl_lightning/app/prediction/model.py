"""`load_model`: a run's model, with its preprocessing, classes, threshold and privacy statements."""

import pickle
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch
from lightning import LightningModule
from torch import Tensor, nn

from fl_lightning.app.config.imports import import_class, instantiate
from fl_lightning.app.prediction.description import read_description
from fl_lightning.app.prediction.inputs import parts_of
from fl_lightning.app.run.folder import RunFolder
from fl_lightning.engine.data.batches import inputs_of
from fl_lightning.engine.data.federated import Task
from fl_lightning.engine.data.samples import scaled
from fl_lightning.engine.lightning_classes import MODULES
from fl_lightning.engine.local.stand_in import StandInTrainer, transferred
from fl_lightning.engine.metrics import class_probabilities, decisions
from fl_lightning.engine.outputs import logits_of
from fl_lightning.errors import UserError
from fl_lightning.models import Classifier
from fl_lightning.models.building import SHAPE_KEYS, build_classifier

AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.bfloat16}
"""As Lightning computes on a CPU."""

Files = str | PathLike | Sequence[str | PathLike]


@dataclass(frozen=True)
class Predictions:
    """What a model says about some inputs.

    Args:
        inputs: Each input's name: its file, or its table and row.
        predictions: Each one's class, at the run's threshold. A multi-label model's classes are joined by "; ".
        probabilities: (inputs, classes).
        classes: The columns of `probabilities`.
    """

    inputs: list[str]
    predictions: list[str]
    probabilities: Tensor
    classes: tuple[str, ...]


class StoredModel:
    """A run's global model on the CPU. Call it, or `predict`, with raw files.

    Attributes:
        module: The network with its weights: your own class, where the run had one. It takes preprocessed batches.
        classes: The class names, in the order of the outputs.
        threshold: The positive class's probability from which it is predicted, or None for the likeliest class.
        preprocessing: How raw files become inputs, or None where the run had a data module of its own.
        privacy: The run's privacy statements, as in `summary.json`. Empty: there is no guarantee.
    """

    def __init__(self, module: nn.Module, description: Mapping[str, Any]) -> None:
        self.module, self._description, self._task = module.eval(), description, _task_of(description)
        self.classes = self._task.class_names if self._task else ()
        self.threshold: float | None = description["threshold"]
        self.preprocessing: dict[str, Any] | None = description["preprocessing"]
        self.privacy: list[dict[str, Any]] = description["privacy"]

    def predict(self, files: Files) -> Predictions:
        """Reads files as the run read its own, and gives the run's predictions.

        Args:
            files: An image, a folder of images, a table or a `.npz` file, or a list of these.
        """
        if self.preprocessing is None or self._task is None:
            raise UserError(
                "this run's data came from a data module of your own, so only that knows how to read raw files; give"
                " its batches to fl_lightning.load_model(run).module"
            )
        paths = [files] if isinstance(files, str | PathLike) else files
        table = self._description["table"]
        parts = [part for path in paths for part in parts_of(Path(path).expanduser(), self.preprocessing, table)]
        if not parts:
            raise UserError("there is nothing to predict: the list of files is empty")
        logits = torch.cat([self._logits(batch, self._task) for part in parts for batch in part.batches()])
        probabilities = class_probabilities(logits, multilabel=self._task.multilabel)
        # A model of the user's own may have more outputs than the data has classes.
        classes = (*self.classes, *map(str, range(len(self.classes), probabilities.shape[1])))
        if self._task.multilabel:
            chosen = ["; ".join(classes[label] for label in row.nonzero()) for row in probabilities > 0.5]
        else:
            chosen = [classes[label] for label in decisions(probabilities, self._task.positive, self.threshold)]
        return Predictions([name for part in parts for name in part.names], chosen, probabilities, classes)

    __call__ = predict

    @torch.no_grad()
    def _logits(self, batch: Tensor, task: Task) -> Tensor:
        if batch.shape[1:] != task.input_shape:
            raise UserError(f"an input has the shape {tuple(batch.shape[1:])}, and the model takes {task.input_shape}")
        module: Any = self.module
        like = next(module.parameters())
        inputs = scaled(batch).to(like)
        if isinstance(module, MODULES):
            # A module may do some of its preprocessing in these hooks, which expect labels too.
            labels = torch.zeros((len(batch), task.classes) if task.multilabel else len(batch), dtype=torch.long)
            driven = cast(LightningModule, module)
            with StandInTrainer(training=False).driving(driven):
                inputs = inputs_of(transferred(driven, (inputs, labels), device=like.device, dtype=like.dtype))
        if isinstance(module, Classifier) and module.backbone is not None and module.backbone.frozen:
            inputs = torch.cat([module.backbone(part) for part in inputs.split(8)])
        precision = self._description["precision"]
        with torch.autocast(like.device.type, AUTOCAST.get(precision), enabled=precision in AUTOCAST):
            logits = logits_of(module, inputs)
        if logits is None:
            raise UserError(
                f"{type(module).__name__} has no forward that takes the inputs alone and gives class scores"
            )
        return logits.to("cpu", like.dtype)


def load_model(run: str | PathLike) -> StoredModel:
    """The model in a run's folder. Only `model.json` and `model.pt` are read.

    Where the run had a `model.class_path`, that class is imported, which runs its code.

    Args:
        run: The folder, or the `model.pt` in it.

    Example:
        model = load_model("runs/hospitals")
        print(model.predict("new_scans/").predictions)
    """
    path = Path(run).expanduser()
    folder = RunFolder(path.parent if path.is_file() else path)
    description = read_description(folder)
    with torch.random.fork_rng(devices=[]):
        module = _untrained(description)
    holder = module if isinstance(module, MODULES) else Classifier(module)
    if description["precision"] == "64-true":
        holder.double()
    try:
        holder.load_state_dict(torch.load(folder.model, map_location="cpu", weights_only=True))
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"cannot load {folder.model}: {' '.join(str(error).split())[:300]}") from error
    return StoredModel(module, description)


def _task_of(description: Mapping[str, Any]) -> Task | None:
    if (task := description["task"]) is None:
        return None
    fields: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in task.items()}
    return Task(**fields)


def _untrained(description: Mapping[str, Any]) -> nn.Module:
    section, task = description["model"], _task_of(description)
    source = Path(section["source"]) if "source" in section and Path(section["source"]).exists() else None
    if section["class_path"] is None:
        assert task is not None
        name = f"{section['name'].partition('/')[0]}/{source}" if source else section["name"]
        return build_classifier(name, task, **{key: section[key] for key in SHAPE_KEYS})
    module = instantiate(_own_class(section["class_path"], source), section["init_args"], "model")
    if isinstance(module, MODULES):
        module.setup("fit")
        module.configure_model()
    return module


def _own_class(class_path: str, source: Path | None) -> type:
    """From where it was during the run, and else from the working folder."""
    module, _, name = class_path.rpartition(":" if ":" in class_path else ".")
    if source is not None and module.endswith(".py"):
        class_path = f"{source}:{name}"
    elif source is not None:
        depth = module.count(".") + (source.name == "__init__.py")
        sys.path += [str(root) for root in source.parents[depth : depth + 1] if str(root) not in sys.path]
    return import_class(class_path, nn.Module, "model")
