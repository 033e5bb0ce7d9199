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
    """What holds of a stored config when its command is given again: its kind of noise, and its rules for the data."""
    version = (config.get("data") or {}).get("version", 1)
    return {"secure_noise": config.get("secure_noise", False), "data": {"version": version}}
