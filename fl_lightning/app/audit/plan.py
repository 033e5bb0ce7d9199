"""The set-ups that an audit compares, and the attacks that apply to each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

from fl_lightning.app.config.files import merged
from fl_lightning.app.config.schema import Config, values_of
from fl_lightning.app.run import assembly
from fl_lightning.app.studies.trials import Trial
from fl_lightning.engine.api.contract import Capability
from fl_lightning.engine.federation import Federation
from fl_lightning.engine.options import LocalWork
from fl_lightning.engine.round.composition import Composition
from fl_lightning.errors import NotApplicableError, UserError

EPSILONS = (1, 4, 8)
ATTACKS: dict[str, dict[str, Any]] = {
    "eavesdropper": {},
    "imprint": {},
    "gradient_inversion": {"iterations": 300, "restarts": 1},
    "membership": {},
}
NON_MEMBERS = 0.2
"""The share of each client that is held out: its own examples are the only fair comparison for membership."""


@dataclass(frozen=True)
class SetUp:
    name: str
    label: str
    defences: Mapping[str, Any]
    changes: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""
    audited: bool = False
    """Whether it makes a privacy statement for canaries to test."""
    left_out: Mapping[str, UserError] = field(default_factory=dict)
    trials: tuple[Trial, ...] = ()


def plan(config: Config) -> list[SetUp]:
    """Checks the config as `train` would, and raises its errors, before any trial starts."""
    assembly.check_names(config)
    if not config.data.client_test_fraction:
        config.data.client_test_fraction = NON_MEMBERS
    attack_keys = [each.key for each in config.build_callbacks() if each.contract.attack]
    own = {key: section for key, section in config.callbacks.items() if key not in attack_keys}
    attacks = ATTACKS | {key: config.callbacks[key] for key in attack_keys if key != "canary"}
    if attacks["imprint"].get("persistent"):
        attacks["imprint"] = attacks["imprint"] | {"persistent": False}
    base: dict[str, Any] = config.as_dict() | {"callbacks": {}, "output_dir": None}
    base["federation"]["engine"] = "auto"

    checker = _Checker(Config.from_dict(base))
    own_statements = checker.start(own)
    refused = {key: error for key, section in attacks.items() if (error := checker.refusal({key: section}))}
    setups = [SetUp("none", "No defence", {})]
    if own:
        setups.append(SetUp("own", "Your config", own, note=", ".join(own), audited=own_statements > 0))
    planned = []
    for setup in [*setups, *_defaults(checker.has_batch_norm and config.model.class_path is None)]:
        conflicts = {key: checker.conflict({**setup.defences, key: section}) for key, section in attacks.items()}
        left_out = refused | {key: error for key, error in conflicts.items() if error}
        if checker.hides_updates(setup.defences):
            left_out["membership_update"] = NotApplicableError("the server sees no single update")
        applied = {key: section for key, section in attacks.items() if key not in left_out}
        variants = {setup.name: applied}
        if setup.audited:
            variants[f"{setup.name}-canaries"] = {"canary": config.callbacks.get("canary", {})}
        layers = [base, setup.changes, {"callbacks": setup.defences}]
        trials = tuple(Trial(name, merged([*layers, {"callbacks": each}])) for name, each in variants.items())
        planned.append(replace(setup, left_out=left_out, trials=trials))
    return planned


def _defaults(swap_norm: bool) -> Iterator[SetUp]:
    yield SetUp("quantization", "Quantization, 8 bits", {"quantization": {}})
    yield SetUp("shuffle", "Shuffling across clients", {"shuffle": {}})
    yield SetUp("secure_aggregation", "Secure aggregation", {"secure_aggregation": {}})
    changes, note = ({"model": {"norm": "group"}}, "with GroupNorm for BatchNorm") if swap_norm else ({}, "")
    for key, label in (("dp_sgd", "DP-SGD"), ("client_dp", "Client DP at the server")):
        for epsilon in EPSILONS:
            defences = {key: {"target_epsilon": epsilon}}
            yield SetUp(f"{key}-{epsilon}", f"{label}, epsilon {epsilon}", defences, changes, note, audited=True)


class _Checker:
    """Asks the callbacks themselves whether they can run on this model and data."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.fabric = assembly.build_fabric(
            replace(config.fabric, accelerator="cpu", devices=1, num_nodes=1, precision="32-true")
        )
        self.data = assembly.build_data(config)
        self.module = assembly.build_module(
            config, self.data, assembly.build_fabric(replace(config.fabric, devices=1, num_nodes=1)).device
        )
        self.has_batch_norm = any(isinstance(each, _BatchNorm) and each.training for each in self.module.modules())

    def _callbacks(self, sections: Mapping[str, Any]) -> list[Any]:
        return replace(self.config, callbacks=dict(sections)).build_callbacks()

    def start(self, sections: Mapping[str, Any]) -> int:
        """Makes every check before training, and returns the number of privacy statements."""
        options = values_of(self.config.federation) | values_of(self.config.client, LocalWork)
        federation = Federation(
            **options, callbacks=self._callbacks(sections), seed=self.config.seed, fabric=self.fabric
        )
        return len(federation.prepare(self.module, self.data).outcome().privacy)

    def refusal(self, sections: Mapping[str, Any]) -> UserError | None:
        try:
            self.start(sections)
        except UserError as error:
            return error
        return None

    def hides_updates(self, sections: Mapping[str, Any]) -> bool:
        return bool(Composition(self._callbacks(sections)).removers(Capability.INDIVIDUAL_UPDATES))

    def conflict(self, sections: Mapping[str, Any]) -> UserError | None:
        try:
            Composition(self._callbacks(sections))
        except NotApplicableError:
            return NotApplicableError("the defence takes away what this attack needs")
        return None
