"""Tells what a user asked for from what an earlier version stored as its default."""

from collections.abc import Mapping
from typing import Any

EARLIER_WANDB_KEYS = {"mode", "project", "entity", "name", "group", "upload_private_images"}
"""Runs store every key, so a `wandb` section with just these was written while `report.images` defaulted to true."""


def upgraded(config: Mapping[str, Any]) -> dict[str, Any]:
    """One file's config, without the `report.images: true` that nobody chose."""
    wandb, report = config.get("wandb"), config.get("report")
    if isinstance(wandb, Mapping) and wandb.keys() == EARLIER_WANDB_KEYS and report == {"images": True}:
        return {**config, "report": {"images": None}}
    return dict(config)


def as_resumed(config: Mapping[str, Any]) -> dict[str, Any]:
    """The stored keys that hold when the same command is given again: a seeded study goes on seeded."""
    return {key: config[key] for key in ("secure_noise",) if key in config}
