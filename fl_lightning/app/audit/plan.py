"""The set-ups that an audit compares, and the trials that put each under the attacks that apply."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fl_lightning.app.audit.checker import Preflight, quiet
from fl_lightning.app.audit.columns import Sections, attack_sections, build
from fl_lightning.app.config.files import merged
from fl_lightning.app.config.schema import Config, callback_sections
from fl_lightning.app.run import assembly
from fl_lightning.app.run.folder import RunFolder
from fl_lightning.app.search.mechanisms import MECHANISMS
from fl_lightning.app.trials.full import FullTrial
from fl_lightning.errors import NotApplicableError, UserError

EPSILONS = (1, 4, 8)
TRIAL_SUFFIXES = {"canary": "canaries"}
AUDITED_MECHANISMS = ("dp_sgd", "client_dp")


@dataclass(frozen=True)
class AuditRow:
    """One set-up of an audit.

    Args:
        name: Names it in `audit.json`.
        label: Names it on the page.
        defences: Its callbacks, without the config's algorithms, which every row has.
        changes: What else differs from the config.
        note: Shown under the label.
        audited: Whether it makes a privacy statement for attacks to test.
        left_out: Why an attack does not run, by its key.
        trials: Those of every seed. A seed's first trial gives the set-up's cost.
        refusal: Why a default set-up cannot run at all.
        mechanism: Its entry in `MECHANISMS`, if the audit may tune it.
        epsilon: What it is tuned for.
    """

    name: str
    label: str
    defences: Mapping[str, Any]
    changes: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""
    audited: bool = False
    left_out: Mapping[str, UserError] = field(default_factory=dict)
    trials: tuple[FullTrial, ...] = ()
    refusal: UserError | None = None
    mechanism: str | None = None
    epsilon: float | None = None


def _defaults(swap_norm: bool) -> Iterator[AuditRow]:
    yield AuditRow("quantization", "Quantization, 8 bits", {"quantization": {}})
    yield AuditRow("shuffle", "Shuffling across clients", {"shuffle": {}})
    yield AuditRow("secure_aggregation", "Secure aggregation", {"secure_aggregation": {}})
    yield from _private_rows(EPSILONS, swap_norm)


def _private_rows(epsilons: Sequence[float], swap_norm: bool) -> Iterator[AuditRow]:
    changes, note = ({"model": {"norm": "group"}}, "with GroupNorm for BatchNorm") if swap_norm else ({}, "")
    for name in AUDITED_MECHANISMS:
        key, label = MECHANISMS[name].key, MECHANISMS[name].label
        for epsilon in epsilons:
            defences, titled = {key: {"target_epsilon": epsilon}}, f"{label}, epsilon {epsilon:g}"
            yield AuditRow(f"{name}-{epsilon:g}", titled, defences, changes, note, mechanism=name, epsilon=epsilon)


def _named(config: Config) -> Iterator[AuditRow]:
    """The rows of `audit.setups`. One that is null is off, and takes a default row of its name with it."""
    for name, given in config.audit.setups.items():
        if given is None or given is False or (name == "none" and not given):
            continue
        if name in ("none", "own"):
            raise UserError(f"audit.setups.{name}: the audit has a row of that name; choose another")
        sections = callback_sections(given, f"audit.setups.{name}")
        for callback in build(config, sections):
            if callback.contract.attack:
                raise UserError(
                    f"audit.setups.{name}: {callback.key} is an attack; put it under callbacks, where it meets every"
                    " set-up"
                )
        yield AuditRow(name, name, sections, note=", ".join(sections))


def _folder_name(name: str) -> str:
    """A name is the user's text: it may hold a slash, or differ from another only in case."""
    plain = re.sub(r"[^a-z0-9_]+", "_", name.lower())[:40]
    return f"setup-{plain}" + ("" if plain == name else f"-{hashlib.sha256(name.encode()).hexdigest()[:6]}")


class AuditPlanner:
    """Gives rows their trials. It checks the config as `train` would, and raises its errors, before any starts."""

    def __init__(self, config: Config, attacks: Sections | None = None) -> None:
        assembly.check_names(config)
        contracts = {callback.key: callback.contract for callback in build(config, config.callbacks)}
        self.config, self.named = config, list(_named(config))
        self.unarmed = {key: section for key, section in config.callbacks.items() if not contracts[key].attack}
        self.algorithms = {key: section for key, section in self.unarmed.items() if contracts[key].algorithm}
        attacks = self.attacks = attack_sections(config) if attacks is None else attacks
        self.base: dict[str, Any] = config.as_dict() | {
            "callbacks": {},
            "output_dir": None,
            "record": None,
            "audit": {},
        }
        self.base["federation"]["engine"] = "auto"
        self.checker = Preflight(Config.from_dict(self.base))
        self.guarantee_tests = [attack.key for attack in build(config, attacks) if attack.contract.tests_guarantee]
        self.planting = [attack.key for attack in build(config, attacks) if attack.contract.plants_records]
        self.seen: dict[str, AuditRow] = {}

    def given_rows(self) -> list[AuditRow]:
        """No defence, the config's own, and those of `audit.setups`."""
        rows = [self.undefended_row()]
        if self.unarmed != self.algorithms:
            rows.append(self.own_row("own"))
        for row in self.named:
            try:
                rows.append(self.planned(row, _folder_name(row.name)))
            except UserError as error:
                raise UserError(f"audit.setups.{row.name}: {error}") from error
        return rows

    def undefended_row(self) -> AuditRow:
        return self.planned(AuditRow("none", "No defence", {}, note=", ".join(self.algorithms)), "none")

    def own_row(self, folder: str) -> AuditRow:
        own = {key: section for key, section in self.unarmed.items() if key not in self.algorithms}
        # The config's own order, which decides between callbacks of one stage.
        return self.planned(AuditRow("own", "Your config", own, note=", ".join(self.unarmed)), folder, self.unarmed)

    def default_rows(self, more_epsilons: Sequence[float] = ()) -> list[AuditRow]:
        """The shipped defences' rows, without their trials."""
        swap_norm = self.checker.has_batch_norm and self.config.model.class_path is None
        rows = {row.name: row for row in (*_defaults(swap_norm), *_private_rows(more_epsilons, swap_norm))}
        wanted = [
            row for row in rows.values() if self.config.audit.defaults and row.name not in self.config.audit.setups
        ]
        mechanisms = list(dict.fromkeys(row.mechanism or row.name for row in wanted))
        return sorted(wanted, key=lambda row: (mechanisms.index(row.mechanism or row.name), row.epsilon or 0))

    def planned_or_refused(self, row: AuditRow) -> AuditRow:
        try:
            with quiet():
                return self.planned(row, row.name)
        except UserError as error:
            return replace(row, refusal=error)

    def planned(self, row: AuditRow, folder: str, sections: Sections | None = None) -> AuditRow:
        """The row with its trials, which are an earlier row's if the two are equal."""
        sections = callback_sections(sections or {**self.algorithms, **row.defences}, "callbacks")
        stages = {callback.key: callback.contract.stage for callback in build(self.config, sections)}
        identity = json.dumps([row.changes, sorted(sections.items(), key=lambda item: stages[item[0]])], sort_keys=True)
        if (twin := self.seen.get(identity)) is None:
            twin = self.seen[identity] = self._with_trials(row, folder, sections)
        return replace(row, audited=twin.audited, left_out=twin.left_out, trials=twin.trials)

    def as_begun(self, row: AuditRow, root: Path, given: Collection[str]) -> AuditRow:
        """A trial that has begun keeps its shipped attacks, and the settings of those that were never `given`."""
        shipped = {key for key, section in self.attacks.items() if "class_path" not in section}
        trials, left_out = [], dict(row.left_out)
        for trial in row.trials:
            if (folder := RunFolder(root / trial.name)).config.exists():
                planned, begun = trial.config["callbacks"], folder.read_config()["callbacks"]
                missing = (planned.keys() & shipped) - begun.keys()
                left_out |= dict.fromkeys(missing, UserError("this set-up began without it; audit in a new folder"))
                kept = (begun.keys() & shipped) - (planned.keys() & set(given))
                callbacks = {key: section for key, section in planned.items() if key not in missing}
                callbacks |= {key: section for key, section in begun.items() if key in kept}
                trial = replace(trial, config={**trial.config, "callbacks": callbacks})
            trials.append(trial)
        return replace(row, trials=tuple(trials), left_out=left_out)

    def _with_trials(self, row: AuditRow, folder: str, sections: Sections) -> AuditRow:
        checker = self.checker
        if row.changes:
            changed = Config.from_dict(merged([checker.config.as_dict(), row.changes]))
            checker = Preflight(changed, checker.data)
            checker.pointless = self.checker.pointless
        audited = bool(checker.claimants(sections))
        left_out = {key: UserError(f"the set-up has a callback named {key}") for key in self.attacks if key in sections}
        attacks = {key: section for key, section in self.attacks.items() if key not in left_out}
        tests = {key: attacks.pop(key) for key in (*self.guarantee_tests, *self.planting) if key in attacks}

        groups, refused = checker.share_out(sections, attacks)
        left_out |= refused
        variants = {f"{folder}-{next(iter(group))}" if place else folder: group for place, group in enumerate(groups)}
        for key, section in tests.items():
            if not audited and key in self.guarantee_tests:
                left_out[key] = NotApplicableError("no epsilon is claimed")
            elif error := checker.refusal({**sections, key: section}):
                left_out[key] = error
            else:
                variants[f"{folder}-{TRIAL_SUFFIXES.get(key, key)}"] = {key: section}

        # The rows without a guarantee train on the same data as those with one.
        wandb = {"wandb": {"upload_private_metrics": bool(self.config.wandb.upload_private_metrics)}}
        first, trials = self.config.seed, []
        is_the_configs = row.name == ("none" if self.unarmed == self.algorithms else "own")
        for seed in range(first, first + self.config.audit.seeds):
            for name, group in variants.items():
                layers = [self.base, wandb, row.changes, {"seed": seed, "callbacks": {**sections, **group}}]
                is_brief = not (is_the_configs and name == folder and seed == first)
                trials.append(FullTrial(name if seed == first else f"{name}-seed{seed}", merged(layers), is_brief))
        return replace(row, audited=audited, left_out=left_out, trials=tuple(trials))
