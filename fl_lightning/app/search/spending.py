"""The epsilon of many runs on the same data together."""

from collections.abc import Iterable, Mapping
from typing import Any

from fl_lightning.app.reports.evidence import STRENGTH
from fl_lightning.app.run.folder import RunFolder
from fl_lightning.engine.checkpoint import load_checkpoint
from fl_lightning.privacy.account import Budgets
from fl_lightning.privacy.accounting import epsilon_of
from fl_lightning.privacy.events import Gaussian

Ledger = Mapping[str, Mapping[str, Any]]
"""A ledger's `state_dict`."""

MOST_TIGHT_EVENTS = 8
"""Each kind of sampled release costs the tight accountant a transform, so more of them get the Renyi bound."""


def ledgers_in(folders: Iterable[RunFolder]) -> list[Ledger]:
    return [load_checkpoint(folder.checkpoint)["ledger"] for folder in folders if folder.checkpoint.exists()]


def totals(ledgers: Iterable[Ledger]) -> list[dict[str, Any]]:
    """For each protected unit, all the runs that have a guarantee for it, composed.

    Each run counts with the most that any of its parties spent, since records may change clients between runs. The
    total has the smallest delta and the weakest adversary among them.
    """
    by_unit: dict[str, list[Mapping[str, Any]]] = {}
    for ledger in ledgers:
        for account in ledger.values():
            if account["reason"] is None and (account["gaussian"] or account["pure"]):
                by_unit.setdefault(account["claim"]["unit"], []).append(account)
    return [_total(unit, accounts) for unit, accounts in by_unit.items()]


def _total(unit: str, accounts: list[Mapping[str, Any]]) -> dict[str, Any]:
    events: list[Gaussian] = []
    delta, others = min(account["claim"]["delta"] or 1e-5 for account in accounts), 0.0
    further_delta = 0.0
    for account in accounts:
        if account["preset"] is None and not account["pure"]:
            events += Budgets.from_state(account["gaussian"]).pooled().histories()[0]
        else:
            # A filter or a pure mechanism adds its own epsilon and delta.
            others, further_delta = others + account["worst"], further_delta + account["claim"]["delta"]
    is_quick = all(event.rate >= 1 for event in events) or len(set(events)) <= MOST_TIGHT_EVENTS
    return {
        "unit": unit,
        "runs": len(accounts),
        "epsilon": others + (epsilon_of(events, delta, "tight" if is_quick else "rdp") if events else 0.0),
        "delta": delta + further_delta,
        "against": min((account["claim"]["against"] for account in accounts), key=STRENGTH.__getitem__),
    }
