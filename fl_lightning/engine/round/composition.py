"""Orders callbacks by their contracts, and refuses those that do not compose."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from fl_lightning.engine.api.callback import FederatedCallback, overrides
from fl_lightning.engine.api.contract import Capability, Stage
from fl_lightning.errors import NotApplicableError, UserError

PRESUMED = {
    "on_upload": {Capability.EXACT_UPDATES},
    "on_decode": {Capability.EXACT_UPDATES, Capability.LINEAR_SUM},
    "on_receive": {Capability.EXACT_UPDATES},
    "on_mix": {Capability.EXACT_UPDATES, Capability.ISOLATED_UPDATES},
    "on_commit": {Capability.ISOLATED_UPDATES},
}
"""What a defence with each hook takes away, unless its contract `keeps` it."""


def removals(callback: FederatedCallback) -> set[Capability]:
    contract = callback.contract
    hooks = [] if contract.attack else [hook for hook in PRESUMED if overrides(callback, hook)]
    return {lost for hook in hooks for lost in PRESUMED[hook] if lost not in contract.keeps} | set(contract.removes)


class Composition:
    """A valid set of callbacks, in the order of their stages."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        for callback in callbacks:
            _check_alone(callback)
        self.callbacks: list[FederatedCallback] = sorted(callbacks, key=lambda each: (each.contract.stage, each.key))
        for first, second in itertools.permutations(self.callbacks, 2):
            _check_pair(first, second)
        self._by_hook: dict[str, list[FederatedCallback]] = {}

    def __iter__(self) -> Iterator[FederatedCallback]:
        return iter(self.callbacks)

    def having(self, hook: str) -> list[FederatedCallback]:
        if hook not in self._by_hook:
            self._by_hook[hook] = [callback for callback in self if overrides(callback, hook)]
        return self._by_hook[hook]

    def needs(self, capability: Capability) -> bool:
        return any(capability in callback.contract.needs for callback in self)

    def removers(self, capability: Capability) -> list[str]:
        return [callback.key for callback in self if capability in removals(callback)]

    def defences(self) -> "Composition":
        return Composition([callback for callback in self if not callback.contract.attack])


def _check_alone(callback: Any) -> None:
    name = type(callback).__name__
    if not isinstance(callback, FederatedCallback):
        raise UserError(f"{name} is not a FederatedCallback; subclass fl_lightning.FederatedCallback")
    contract = callback.contract
    if overrides(callback, "on_upload") and contract.stage is Stage.COMMIT:
        raise UserError(f"{name} has on_upload but no stage; declare one, as in contract = Contract(Stage.RANDOMIZE)")
    if contract.stage is Stage.MIX and Capability.WHOLE_COHORT not in contract.needs:
        raise UserError(f"{name} mixes messages, so its contract must need Capability.WHOLE_COHORT")
    if overrides(callback, "on_mix") and contract.stage is Stage.COMMIT:
        raise UserError(f"{name} has on_mix but no stage; declare Stage.MIX")


def _check_pair(needer: FederatedCallback, other: FederatedCallback) -> None:
    if needer.key == other.key:
        raise UserError(f"two callbacks have the key '{needer.key}'; remove one, or give it another `key`")
    needs = set(needer.contract.needs)
    if Capability.INDIVIDUAL_UPDATES in needer.contract.removes:
        needs.add(Capability.LINEAR_SUM)
    if other.contract.stage > needer.contract.stage:
        needs.discard(Capability.REAL_VALUES)
    for capability in Capability:
        if capability in needs & removals(other):
            raise NotApplicableError(
                f"{needer.key} cannot run with {other.key}: it needs {capability.value}, which {other.key} takes"
                " away. Switch one of them off"
            )
