"""Loads the classes that a config names by `class_path`. This is the only place where a config runs code."""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fl_lightning.errors import UserError


def import_class(class_path: str, base: Any, section: str) -> Any:
    """Finds `module.Class`, `module:Class` or `file.py:Class`, also in the working folder."""
    module, _, name = class_path.rpartition(":" if ":" in class_path else ".")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    if not module:
        raise UserError(f"{section}.class_path must be module.Class or file.py:Class, got '{class_path}'")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        found = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise UserError(f"{section}.class_path: cannot import {class_path}: {type(error).__name__}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        wanted = " or ".join(kind.__name__ for kind in (base if isinstance(base, tuple) else (base,)))
        raise UserError(f"{section}.class_path: {class_path} is not a subclass of {wanted}")
    return found


def instantiate(kind: Any, init_args: Mapping[str, Any], section: str) -> Any:
    try:
        return kind(**init_args)
    except (TypeError, ValueError, OSError) as error:
        raise UserError(f"{section}.init_args: cannot build {kind.__name__}: {error}") from error
