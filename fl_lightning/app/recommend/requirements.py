"""`--require`: what a recipe must achieve. What was not measured never meets a requirement."""

import math
import operator
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fl_lightning.app.config.metric_names import check_metric
from fl_lightning.app.config.schema import Config, shipped_callbacks
from fl_lightning.app.reports import words
from fl_lightning.errors import UserError, unknown

Metrics = Mapping[str, Any]

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?%?"
_REQUIREMENT = re.compile(
    rf"\s*(?P<metric>[^<>=]*[^<>=\s])\s*(?P<operator><=|>=|<|>)\s*(?:(?P<limit>[-+]?{_NUMBER})"
    rf"|(?:(?P<times>{_NUMBER})\s*\*\s*)?baseline\s*(?:(?P<sign>[-+*])\s*(?P<change>{_NUMBER}))?)\s*"
)
OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
OF_THE_STATEMENT = ("epsilon", "delta")
SHARES = ("accuracy", "auc", "sensitivity", "specificity")
"""Metrics that end in one of these lie between 0 and 1."""
EVERY_SITE = "site/*/"


@dataclass(frozen=True)
class Requirement:
    """`metric`, compared by `operator` with `factor` times the baseline's value plus `offset`."""

    text: str
    metric: str
    operator: str
    offset: float
    factor: float = 0.0

    @property
    def wanted(self) -> str:
        if not self.factor:
            return words.comparison(self.metric, self.operator, words.figure(self.metric, self.offset))
        limit = "its value without protection" if self.factor == 1 else f"{self.factor:g} times its unprotected value"
        if self.offset:
            limit += f", {'plus' if self.offset > 0 else 'less'} {words.figure(self.metric, abs(self.offset))}"
        return words.comparison(self.metric, self.operator, limit)

    def for_each(self, sites: Sequence[str]) -> list["Requirement"]:
        """One for each site if it is about every site, and else itself."""
        if not self.metric.startswith(EVERY_SITE):
            return [self]
        return [replace(self, metric=f"site/{site}/{self.metric.removeprefix(EVERY_SITE)}") for site in sites]

    def limit(self, baseline: Metrics) -> float | None:
        if not self.factor:
            return self.offset
        return None if (before := _value(baseline, self.metric)) is None else self.factor * before + self.offset

    def is_met(self, metrics: Metrics, baseline: Metrics) -> bool:
        value, limit = _value(metrics, self.metric), self.limit(baseline)
        return value is not None and limit is not None and OPERATORS[self.operator](value, limit)

    def shortfall(self, metrics: Metrics, baseline: Metrics) -> float:
        """From 0, if it is met, to 1."""
        value, limit = _value(metrics, self.metric), self.limit(baseline)
        if value is None or limit is None:
            return 1.0
        scale = 1.0 if self.metric.endswith(SHARES) else abs(limit) or 1.0
        return 0.0 if self.is_met(metrics, baseline) else min(abs(value - limit) / scale, 1.0)

    def finding(self, seeds: Sequence[Metrics], baseline: Metrics) -> tuple[bool, str]:
        """Whether the mean over the seeds meets it, and the figures in words."""
        values = [value for seed in seeds if (value := _value(seed, self.metric)) is not None]
        if not values or len(values) < len(seeds):
            return False, "not measured"
        if (limit := self.limit(baseline)) is None:
            return False, "not measured without protection"
        mean = statistics.fmean(values)
        notes = [f"{words.figure(self.metric, limit)} is needed"] * bool(self.factor)
        if 0 < (short := sum(not self.is_met(seed, baseline) for seed in seeds)) < len(seeds):
            notes.append(f"{short} of {len(seeds)} runs fell short")
        found = words.figure(self.metric, mean) + (f" ({'; '.join(notes)})" if notes else "")
        return self.is_met({self.metric: mean}, baseline), found


def parse_requirements(texts: Sequence[str], config: Config) -> list[Requirement]:
    """Refuses what cannot be read, and a metric that no run can log."""
    if not texts:
        raise UserError("say what the recipe must achieve, as in --require 'epsilon<=3' --require 'global/auc>=0.9'")
    requirements = list(map(parse_requirement, texts))
    for requirement in requirements:
        if requirement.metric not in OF_THE_STATEMENT:
            check_metric(requirement.metric, [config], f"--require '{requirement.text}'", also=shipped_callbacks())
    return requirements


def parse_requirement(text: str) -> Requirement:
    if not (match := _REQUIREMENT.fullmatch(text.replace("≤", "<=").replace("≥", ">="))):
        raise UserError(
            f"cannot read --require '{text}'; write it in quotes, as 'epsilon<=3', 'global/auc>=0.9',"
            " 'global/accuracy>=baseline-0.03' or 'site/*/sensitivity>=baseline*0.95'"
        )
    metric, sign, change = match["metric"], match["sign"], _number(match["change"] or "0")
    if match["limit"]:
        factor, offset = 0.0, _number(match["limit"])
    else:
        factor = _number(match["times"] or "1") * (change if sign == "*" else 1)
        offset = {"+": change, "-": -change}.get(sign, 0.0)
    if metric.lower() in OF_THE_STATEMENT:
        metric, largest = metric.lower(), 1 if metric.lower() == "delta" else math.inf
        if factor or match["operator"].startswith(">") or not 0 < offset < largest:
            raise UserError(
                f"--require '{text}': {metric} takes an upper limit above 0, as 'epsilon<=3' or 'delta<=1e-6'"
            )
    elif metric.endswith(SHARES) and max(abs(offset), factor / 10) > 1:
        raise UserError(f"--require '{text}': {metric} lies between 0 and 1; write 0.9 or 90%")
    return Requirement(text, metric, match["operator"], offset, factor)


def upper_limit(requirements: Sequence[Requirement], name: str) -> float | None:
    """The largest epsilon or delta to aim at. A strict limit gets one just below it."""
    limits = [one.offset * (1 if one.operator == "<=" else 0.999) for one in requirements if one.metric == name]
    return min(limits, default=None)


def check_sites(requirements: Sequence[Requirement], sites: Sequence[str]) -> None:
    for requirement in requirements:
        if requirement.metric.startswith("site/"):
            site, where = requirement.metric[5:].rpartition("/")[0], f"--require '{requirement.text}'"
            if not sites:
                raise UserError(f"{where}: the data has no named sites with test examples of their own")
            if site not in ("*", *sites):
                raise UserError(f"{where}: {unknown('site', site, sites)}")


def check_measured(requirements: Sequence[Requirement], baseline: Metrics) -> None:
    """Refuses a score that this model and data do not give, as the undefended run shows."""
    measured = [name for name in baseline if name.startswith(("global/", "clients/"))]
    for requirement in requirements:
        name = re.sub("^site/.*/", "global/", requirement.metric)
        if name.startswith(("global/", "clients/")) and name not in measured:
            valid = ", ".join(name for name in measured if not name.endswith(("_low", "_high")))
            raise UserError(
                f"--require '{requirement.text}': this model and data do not give that metric, only {valid}"
            )


def _number(text: str) -> float:
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def _value(metrics: Metrics, name: str) -> float | None:
    value = metrics.get(name)
    return value if isinstance(value, int | float) and math.isfinite(value) else None
