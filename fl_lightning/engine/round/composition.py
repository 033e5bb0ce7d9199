"""Orders callbacks by their contracts, and refuses those that do not compose."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from fl_lightning.engine.api.callback import FederatedCallback, overrides
from fl_lightning.engine.api.contract import Capability, Stage
from fl_lightning.engine.api.layout import Entries
from fl_lightning.errors import NotApplicableError, UserError

T = TypeVar("T")

PRESUMED = {
    "on_upload": {Capability.EXACT_UPDATES},
    "on_decode": {Capability.EXACT_UPDATES, Capability.LINEAR_SUM},
    "on_receive": {Capability.EXACT_UPDATES, Capability.PLAIN_MEAN},
    "on_mix": {Capability.EXACT_UPDATES, Capability.ISOLATED_UPDATES},
    "on_aggregate": {Capability.AVERAGING, Capability.PLAIN_MEAN},
    "on_release": {Capability.PLAIN_MEAN},
    "on_commit": {Capability.ISOLATED_UPDATES},
    "on_local_end": {Capability.PLAIN_INCREMENTS},
    "extra_shapes": {Capability.POST_PROCESSING, Capability.PLAIN_INCREMENTS},
}
"""What a defence or an algorithm with each hook takes away, unless its contract `keeps` it."""

BEFORE_CENTRAL_NOISE = ("on_wire", "on_receive", "on_sum")
AFTER_CENTRAL_NOISE = ("on_release", "on_broadcast", "announce", "broadcast_extras")


def removals(callback: FederatedCallback) -> set[Capability]:
    contract = callback.contract
    if contract.attack:
        return set(contract.removes)
    presumed = {lost for hook in PRESUMED if overrides(callback, hook) for lost in PRESUMED[hook]}
    # What it sees before the noise, it could carry round it.
    if all(any(overrides(callback, hook) for hook in hooks) for hooks in (BEFORE_CENTRAL_NOISE, AFTER_CENTRAL_NOISE)):
        presumed.add(Capability.ISOLATED_UPDATES)
    return (presumed - set(contract.keeps)) | set(contract.removes)


def requirements(callback: FederatedCallback) -> set[Capability]:
    needs = set(callback.contract.needs)
    if Capability.INDIVIDUAL_UPDATES in callback.contract.removes:
        needs.add(Capability.LINEAR_SUM)
    if overrides(callback, "on_aggregate"):
        needs.add(Capability.INDIVIDUAL_UPDATES)
    return needs


class Composition:
    """A valid set of callbacks, in the order of their stages. Within a stage they keep the order they were given in.

    A callback's key plays no part. The owner of the update's clip goes last in its stage, so that its bound is sent.
    """

    def __init__(self, callbacks: Sequence[Any]) -> None:
        for callback in callbacks:
            _check_alone(callback)
        self.callbacks: list[FederatedCallback] = sorted(callbacks, key=_place)
        for first, second in itertools.permutations(self.callbacks, 2):
            _check_pair(first, second)
        self.with_public_records = [callback.key for callback in self if callback.contract.public_records]
        self.has_attacks = any(callback.contract.attack for callback in self)
        self._by_hook: dict[str, list[FederatedCallback]] = {}

    def __iter__(self) -> Iterator[FederatedCallback]:
        return iter(self.callbacks)

    def having(self, hook: str) -> list[FederatedCallback]:
        if hook not in self._by_hook:
            self._by_hook[hook] = [callback for callback in self if overrides(callback, hook)]
        return self._by_hook[hook]

    def watching(self, hook: str) -> list[FederatedCallback]:
        """Those with the hook, less the attacks that would not look at the copy that is made for them."""
        return [callback for callback in self.having(hook) if not (callback.contract.attack and callback.skips(hook))]

    def in_training(self, hook: str) -> list[FederatedCallback]:
        """Those with one of Lightning's hooks. The owner of the gradients goes first, so the rest see its result."""
        return sorted(self.having(hook), key=lambda callback: Capability.GRADIENTS not in callback.contract.needs)

    def receivers(self) -> list[FederatedCallback]:
        """Those with `on_receive`, in reverse. The owner of the clip goes last, so that its bound is what is summed."""
        in_reverse = reversed(self.having("on_receive"))
        return sorted(in_reverse, key=_owns_clip)

    def needs(self, capability: Capability) -> bool:
        return any(capability in callback.contract.needs for callback in self)

    def removers(self, capability: Capability) -> list[str]:
        return [callback.key for callback in self if capability in removals(callback)]

    def removers_table(self) -> dict[Capability, list[str]]:
        return {capability: self.removers(capability) for capability in Capability}

    def defences(self) -> "Composition":
        """All but the attacks."""
        return Composition([callback for callback in self if not callback.contract.attack])

    def extra_shapes(self) -> Entries:
        shapes = _by_name(callback.extra_shapes() for callback in self.having("extra_shapes"))
        return tuple((name, tuple(shape)) for name, shape in shapes.items())

    def announced(self) -> dict[str, float]:
        return _by_name(callback.announce() for callback in self.having("announce"))

    def broadcast_extras(self) -> dict[str, Tensor]:
        return _by_name(callback.broadcast_extras() for callback in self.having("broadcast_extras"))


def _by_name(parts: Iterable[Mapping[str, T]]) -> dict[str, T]:
    named: dict[str, T] = {}
    for part in parts:
        if taken := named.keys() & part.keys():
            raise UserError(f"two callbacks send a value named '{min(taken)}'; rename one")
        named |= part
    return named


def _owns_clip(callback: FederatedCallback) -> bool:
    return Capability.UPDATE_CLIPPING in callback.contract.needs


def _place(callback: FederatedCallback) -> tuple[Stage, bool]:
    return callback.contract.stage, _owns_clip(callback)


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
    if contract.attack and (overrides(callback, "on_aggregate") or overrides(callback, "extra_shapes")):
        raise UserError(f"{name} is an attack, so it can neither aggregate nor make clients send extra tensors")


def _check_pair(needer: FederatedCallback, other: FederatedCallback) -> None:
    if needer.key == other.key:
        raise UserError(f"two callbacks have the key '{needer.key}'; remove one, or give it another `key`")
    if overrides(needer, "on_aggregate") and overrides(other, "on_aggregate"):
        raise NotApplicableError(f"{needer.key} and {other.key} are both aggregation rules. Switch one of them off")
    needs = requirements(needer)
    if other.contract.stage > needer.contract.stage:
        needs.discard(Capability.REAL_VALUES)
    for capability in Capability:
        if capability in needs & removals(other):
            raise NotApplicableError(
                f"{needer.key} cannot run with {other.key}: it needs {capability.value}, which {other.key} takes"
                " away. Switch one of them off"
            )
