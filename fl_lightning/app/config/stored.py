"""Tells what a user asked for from what an earlier version stored as its default."""

from collections.abc import Mapping
from typing import Any

EARLIER_WANDB_KEYS = {"mode", "project", "entity", "name", "group", "upload_private_images"}
"""Runs store every key, so a `wandb` section with just these was written under the earlier defaults."""


def _has_earlier_defaults(config: Mapping[str, Any]) -> bool:
    return isinstance(wandb := config.get("wandb"), Mapping) and wandb.keys() == EARLIER_WANDB_KEYS


def upgraded(config: Mapping[str, Any]) -> dict[str, Any]:
    """One file's config, without the `report.images: true` that nobody chose."""
    if _has_earlier_defaults(config) and config.get("report") == {"images": True}:
        return {**config, "report": {"images": None}}
    return dict(config)


def attacks_on_first_client(config: Mapping[str, Any]) -> list[str]:
    """The attacks of a stored run whose victim is client 0, as it was by default."""
    sections = (config.get("callbacks") or {}) if _has_earlier_defaults(config) else {}
    return [key for key, section in sections.items() if (section or {}).get("client") == 0]


def attacks_on_first_round(config: Mapping[str, Any]) -> list[str]:
    """The attacks of a stored run that take round 1 alone, as a malicious server did by default."""
    sections = (config.get("callbacks") or {}) if _has_earlier_defaults(config) else {}
    return [key for key in ("imprint", "trap_weights") if (sections.get(key) or {}).get("rounds") == [1]]


def as_resumed(config: Mapping[str, Any]) -> dict[str, Any]:
    """What holds of a stored config when its command is given again: its kind of noise, and its rules for the data."""
    version = (config.get("data") or {}).get("version", 1)
    return {"secure_noise": config.get("secure_noise", False), "data": {"version": version}}
