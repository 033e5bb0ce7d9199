"""Refuses, before any training, the name of a metric that a config's runs cannot log."""

import difflib
import re
from collections.abc import Iterable, Sequence

from fl_lightning.app.config.schema import Config
from fl_lightning.errors import UserError, unknown
from fl_lightning.tasks.task import OBJECTIVES

SCORES = (*dict.fromkeys(name for kind in OBJECTIVES.values() for name in kind.measures), "loss", "examples", "events")
OF_TWO_CLASSES = ("positives", "negatives", "true_positives", "true_negatives", "threshold")
OF_EVERY_RUN = (
    *(f"global/{score}" for score in SCORES),
    *(f"clients/{over}_{score}" for score in SCORES for over in ("mean", "worst")),
    "comm/uplink_bytes",
    "comm/downlink_bytes",
    "cohort/size",
    "cohort/dropped",
    "cohort/only_noise",
    "time/round_seconds",
    "round",
)
WORDS = (
    *(
        "accuracy",
        "beta",
        "bound",
        "epsilon",
        "error",
        "floor",
        "label",
        "labels",
        "leak",
        "leaks",
        "lpips",
        "multiplier",
    ),
    *("noise", "psnr", "recovered", "refuted", "reidentified", "saturated", "token", "tokens", "update", "worst"),
)
"""Callbacks do not declare their metrics, so a shipped one's is refused only for a near miss of one of these."""
IN_WORDS = ("attacker",)
"""Shipped metrics whose value is a text."""


def check_metric(name: str, configs: Sequence[Config], where: str, *, also: Iterable[str] = ()) -> None:
    """Raises a `UserError` that starts with `where`.

    Args:
        name: The metric.
        configs: The runs, any one of which may log it.
        where: Where the name was given.
        also: The keys of shipped callbacks that may run beside those of the configs.
    """
    sections: dict[str, dict] = {key: {} for key in also}
    sections |= {key: section for config in configs for key, section in config.callbacks.items()}
    prefix, _, rest = name.partition("/")
    last = rest.rpartition("/")[2]
    if name in OF_EVERY_RUN or (rest and (prefix == "train" or "class_path" in sections.get(prefix, ()))):
        return
    if prefix in ("global", "site") and rest:
        if re.sub("_(low|high)$", "", last) in SCORES + OF_TWO_CLASSES:
            return
        # A user's module or objective may have scores of its own.
        if any(
            config.model.class_path or (config.data.task and not config.data.objective) for config in configs
        ) and not _respelt(last):
            return
    elif prefix in sections and rest:
        if last in IN_WORDS:
            raise UserError(f"{where}: the metric '{name}' is a text, and cannot be compared")
        if (respelt := _respelt(rest)) is None:
            return
        raise UserError(f"{where}: unknown metric '{name}'; did you mean '{prefix}/{respelt}'?")
    known = [*OF_EVERY_RUN, *(f"{key}/{rest or 'NAME'}" for key in sections)]
    raise UserError(f"{where}: {unknown('metric', name, known)}")


def _respelt(name: str) -> str | None:
    """The name with its near misses mended, or None if it has none."""

    def mend(word: re.Match[str]) -> str:
        return next(iter(difflib.get_close_matches(word[0].lower(), WORDS, n=1, cutoff=0.85)), word[0])

    mended = re.sub("[A-Za-z]+", mend, name)
    return None if mended == name else mended
