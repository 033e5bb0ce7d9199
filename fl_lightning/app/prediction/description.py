"""`model.json`: all that is needed, beside the weights, to apply a run's model to raw files."""

import inspect
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fl_lightning.app.config.imports import import_class
from fl_lightning.app.config.schema import Config
from fl_lightning.app.run.folder import RunFolder
from fl_lightning.engine.api.reporting import Outcome
from fl_lightning.engine.data.federated import FederatedData
from fl_lightning.errors import UserError
from fl_lightning.models.building import SHAPE_KEYS

FORMAT_VERSION = 1
MODEL_KEYS = ("name", *SHAPE_KEYS, "class_path", "init_args")
TABLE_KEYS = ("columns", "encoding", "decimal")


def describe_model(config: Config, data: FederatedData, outcome: Outcome) -> dict[str, Any]:
    """It holds no patient id, no file of the data's, and no figure that training examples gave."""
    return {
        "format_version": FORMAT_VERSION,
        "model": {key: getattr(config.model, key) for key in MODEL_KEYS} | _locations(config),
        "precision": config.fabric.precision,
        "task": asdict(data.task) if data.task else None,
        "preprocessing": data.preprocessing,
        "table": {key: getattr(config.data, key) for key in TABLE_KEYS},
        "threshold": outcome.metrics.get("global/threshold"),
        "round": len(outcome.history),
        "privacy": [statement.as_dict() for statement in outcome.privacy],
    }


def read_description(folder: RunFolder) -> dict[str, Any]:
    if not folder.description.is_file():
        raise UserError(
            f"{folder.path} has no {folder.description.name}; if it is a run's folder, `fl-lightning train --resume` on"
            " it writes one"
        )
    try:
        description = json.loads(folder.description.read_bytes())
        version = int(description["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"cannot read {folder.description}: {error}") from error
    if version > FORMAT_VERSION:
        raise UserError(f"{folder.description} has format version {version}, newer than this release's; upgrade")
    return description


def _locations(config: Config) -> dict[str, str]:
    """Where the model's own files are, for a process in another working folder."""
    if (class_path := config.model.class_path) is not None:
        source = getattr(inspect.getmodule(import_class(class_path, object, "model")), "__file__", None)
        return {"source": str(Path(source).resolve())} if source else {}
    source = config.model.name.partition("/")[2]
    return {"source": str(Path(source).resolve())} if source and Path(source).is_dir() else {}
