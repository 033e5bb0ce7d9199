"""Checkpoints of format 1, of a simulation or of a stock Trainer, and privacy budgets that were stored beside them.

Each step only fills in what is missing, since format 1 grew over several releases.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

State = dict[str, Any]

FORMAT_VERSION = 2
EXACT_STATISTICS = {"began_exact": True}
"""Stands for the held-out budget of a run that had none."""
WHOLE_COHORT = -1
TRACK_FIELDS = ("victim", "estimates", "increments", "correlation", "holds_data")


def upgrade_checkpoint(stored: Mapping[str, Any]) -> State:
    """All that can be told from the file alone. `upgrade_for_run` does the rest."""
    if stored["format_version"] >= FORMAT_VERSION:
        return dict(stored)
    accounts = stored["ledger"]
    added = {
        "earlier_fits": 0,
        "skips_copies": False,
        "client_states": {},
        "partition": None,
        # Noise followed the seed by default, and at most the ledger says so.
        "seeded": not accounts or any(account.get("seeded", True) for account in accounts.values()),
    }
    ledger = {key: upgrade_account({"held_out": EXACT_STATISTICS} | account) for key, account in accounts.items()}
    state: State = added | dict(stored) | {"ledger": ledger}
    if state.get("open_round"):
        state["open_round"] = {"states": {}} | state["open_round"]
    return state


def upgrade_account(stored: Mapping[str, Any]) -> State:
    """One callback's account: in a checkpoint, or as `budget_state` gave it."""
    added = {"accountant": "rdp", "seeded": False, "earlier_filters": [], "patients": {}, "patient_records": None}
    return added | {"held_out": {}} | dict(stored)


def upgrade_for_run(stored: Mapping[str, Any], callbacks: Iterable[Any], setup: Any) -> State:
    """Fills in what format 1 left to the run's settings. It follows the callbacks' `on_federation_start`."""
    stored = {"validated": {}, **stored}  # What validation leaves in the module was not always stored.
    if stored["format_version"] >= FORMAT_VERSION:
        return stored
    ledger, states = dict(stored["ledger"]), dict(stored["callbacks"])
    for callback in (callback for callback in callbacks if callback.key in states):
        key = callback.key
        shipped = [kind.__name__ for kind in type(callback).__mro__ if kind.__module__.startswith("fl_lightning.")]
        if key in ledger and key in setup.ledger:
            ledger[key] = _labelled(ledger[key], setup.ledger.spent(key))
            if "DPSGD" in shipped and _undercounted(states[key], callback):
                ledger[key]["reason"] = "records repeat, and the rounds before the checkpoint counted each only once"
        for step in (STEPS[name] for name in shipped if name in STEPS):
            states[key] = step(states[key], callback, setup)
    upgraded = dict(stored) | {"format_version": FORMAT_VERSION, "ledger": ledger, "callbacks": states}
    if "weights" in stored:
        # A moving average in frozen parameters was not stored, and so starts from its first values.
        first, parameters = setup.layout.named(setup.initial), dict(setup.architecture.named_parameters())
        moving = {name: first[name].cpu() for name, _ in setup.layout.buffers if name in parameters}
        upgraded["weights"] = moving | stored["weights"]
    return upgraded


def _labelled(account: State, today: State) -> State:
    """The first release did not store what an account claims."""
    claim, labelled = today["claim"], {"claim": today["claim"], "preset": today["preset"]} | account
    if "claim" not in account and (claim["against"], claim["neighbouring"]) == ("global model", "replace"):
        labelled["reason"] = "the rounds before the checkpoint left out what an encoder adds to a blank update"
    return labelled


def _undercounted(state: State, dp_sgd: Any) -> bool:
    spending = dp_sgd._spending
    return spending.has_repeats and not state.get("counts_copies") and state.get("holdings") != spending.digest


def _victims(followed: Iterable[int] = (), client: int | None = 0) -> State:
    """An attack took client 0, unless it was given another."""
    return {"victims": {"client": client, "followed": list(followed)}}


def _analytic_inversion(state: State, attack: Any, setup: Any) -> State:
    return _victims(state["attacked"], client=None) | state if any(state["attacked"]) else state


def _gradient_inversion(state: State, attack: Any, setup: Any) -> State:
    if not isinstance(state["attacked"], bool):
        return state
    return state | {"attacked": [attack.client or 0] if state["attacked"] else []}


def _malicious_server(state: State, attack: Any, setup: Any) -> State:
    """It attacked the first round by default, and no other."""
    return {"attacked": list(range(setup.cohorts.clients)), "diverged": 0} | state


def _eavesdropper(state: State, attack: Any, setup: Any) -> State:
    if "tracks" in state:
        return state
    track = {name: state[name] for name in TRACK_FIELDS if name in state}
    tracks = {} if state["victim"] is None else {attack.client or 0: track}
    return _victims(tracks) | {"tracks": tracks, "worst": {}, "other_leaks": {}} | state


def _membership(state: State, attack: Any, setup: Any) -> State:
    """It gathered evidence about one victim, or about the sum."""
    victim = attack.client or 0
    site = victim if attack._observer.sees_updates else WHOLE_COHORT
    sites = {site: state["evidence"]} if "evidence" in state else {}
    if state.get("gains"):
        sites = {site: {"totals": {"confidence": torch.cat(state["gains"]).double()}}}
    added = {"sites": sites, "took_part": list(range(setup.cohorts.clients)), "uses_control": False, "control": {}}
    return _victims([victim]) | added | state


STEPS: dict[str, Callable[[State, Any, Any], State]] = {
    "AnalyticInversion": _analytic_inversion,
    "GradientInversion": _gradient_inversion,
    "ImprintAttack": lambda state, attack, setup: _victims(client=attack.client) | state,
    "MaliciousServerAttack": _malicious_server,
    "ReconstructionAttack": lambda state, attack, setup: _victims() | {"other_leaks": {}} | state,
    "Eavesdropper": _eavesdropper,
    "MembershipInference": _membership,
    "DPSGD": lambda state, defence, setup: {"holdings": defence._spending.digest} | state,
    "DynamicQuantization": lambda state, defence, setup: {"rounds_done": 0} | state,
}
"""By class. A callback's state goes through the step of its class, and then through those of its bases."""
