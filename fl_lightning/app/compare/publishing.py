"""Words a comparison, and writes it to its folder and to the terminal."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.ticker import PercentFormatter

from fl_lightning.app.compare.arms import Kind
from fl_lightning.app.compare.intervals import Gain
from fl_lightning.app.compare.study import KINDS, SiteComparison, SiteScores
from fl_lightning.app.config.files import to_yaml, without_defaults
from fl_lightning.app.config.schema import Config
from fl_lightning.app.reporters.terminal import console, print_table
from fl_lightning.app.reports import plots, words
from fl_lightning.app.reports.page import rendered
from fl_lightning.app.run.folder import json_bytes
from fl_lightning.files import write_file
from fl_lightning.tasks import Measure
from fl_lightning.text import brief, say

FORMAT_VERSION = 1
PAYS, COSTS, CANNOT_TELL = "pays", "does not pay", "cannot tell"
HEADINGS = {"alone": "Alone", "federated": "Federated", "private": "Private federation", "pooled": "Pooled"}
JOINING: dict[Kind, str] = {"federated": "joining", "private": "joining the private federation"}
NOT_COVERED = (
    "This comparison is not covered by any epsilon: it comes from the test patients, and from models that were trained"
    " without noise. Share it only with those who may see the sites' own figures."
)


def verdict(gain: Gain | None, measure: Measure) -> str:
    """Only an interval that lies wholly on one side of zero decides."""
    if gain is None or gain.low is None or gain.high is None or gain.low <= 0 <= gain.high:
        return CANNOT_TELL
    return PAYS if (gain.low > 0) == measure.higher_is_better else COSTS


def sentence(name: str, kind: Kind, found: SiteComparison) -> str:
    """Whether it pays for a site to join the federation of this kind."""
    site, measure, joining = found.sites[name], found.measure, JOINING[kind]
    gain, alone, joined = site.gains[kind], site.scores["alone"], site.scores[kind]
    whom = f"site {name}" if name.isdigit() else name
    opening = {
        PAYS: f"For {whom}, {joining} pays",
        COSTS: f"For {whom}, {joining} does not pay",
        CANNOT_TELL: f"For {whom}, the data cannot tell whether {joining} pays",
    }[verdict(gain, measure)]
    tested = f"{site.patients} test {'patient' if found.knows_patients else 'example'}{'s' * (site.patients != 1)}"
    if failure := site.failures.get("alone") or site.failures.get(kind):
        return f"{opening}: a training failed ({failure})."
    if gain is None or alone is None or joined is None:
        return f"{opening}: no {measure.words} can be measured on its {tested}."
    change = f"{measure.words} goes from {measure.figure(alone)} alone to {measure.figure(joined)} on {tested}"
    if gain.low is None:
        return f"{opening}: {change}; there are too few patients, or cases among them, for an interval."
    return f"{opening}: {change}, a change of {with_interval(gain, measure)}."


def publish(found: SiteComparison, config: Config, root: Path) -> None:
    joined = [kind for kind in found.kinds if kind in JOINING]
    answers = {kind: [_answer(name, kind, found) for name in found.sites] for kind in joined}
    header, rows = _table(found, joined)
    write_file(root / "comparison.json", json_bytes(_stored(found)))
    page = rendered(
        "compare.html",
        title=f"Does the federation pay for each site of {words.data_name(config)}?",
        found=found,
        answers=answers,
        header=header,
        rows=rows,
        plot=_plot(found, joined),
        method=list(_method(found)),
        not_covered=NOT_COVERED,
        config=to_yaml(without_defaults(config.as_stored())),
    )
    write_file(root / "report.html", page)
    print_table(rows, header)
    for line in (*(text for own in answers.values() for _, text in own), NOT_COVERED):
        console().print(brief(line))
    say(f"The report is {root / 'report.html'}")


def _answer(name: str, kind: Kind, found: SiteComparison) -> tuple[str, str]:
    return verdict(found.sites[name].gains[kind], found.measure), sentence(name, kind, found)


def _stored(found: SiteComparison) -> dict[str, Any]:
    sites = {}
    for name, site in found.sites.items():
        entry: dict[str, Any] = {kind: site.scores[kind] for kind in KINDS}
        prefixes: dict[Kind, str] = {"federated": "", "private": "private_"}
        for kind, prefix in prefixes.items():
            gain = site.gains[kind]
            figures = (gain.value, gain.low, gain.high) if gain else (None, None, None)
            entry |= {f"{prefix}gain{end}": figure for end, figure in zip(("", "_low", "_high"), figures, strict=True)}
            answer = _answer(name, kind, found) if kind in found.kinds else (None, None)
            entry[f"{prefix}verdict"], entry[f"{prefix}sentence"] = answer
        sizes = {"training_examples": site.trained_on, "test_patients": site.patients}
        sites[name] = entry | sizes | {"failures": site.failures}
    return {
        "format_version": FORMAT_VERSION,
        "covered_by_epsilon": False,
        "notice": NOT_COVERED,
        "metric": found.metric,
        "higher_is_better": found.measure.higher_is_better,
        "seeds": found.seeds,
        "sites": sites,
        "privacy": found.privacy,
    }


def _table(found: SiteComparison, joined: list[Kind]) -> tuple[list[str], list[list[str]]]:
    gains = ["Gain" if kind == "federated" else "Private gain" for kind in joined]
    rows = []
    for name, site in found.sites.items():
        scores = [_score(site, kind, found.measure) for kind in found.kinds]
        rows.append([name, *scores, *(with_interval(site.gains[kind], found.measure) for kind in joined)])
    return ["Site", *(HEADINGS[kind] for kind in found.kinds), *gains], rows


def _score(site: SiteScores, kind: Kind, measure: Measure) -> str:
    value = site.scores[kind]
    return "failed" if kind in site.failures else "" if value is None else measure.figure(value)


def with_interval(gain: Gain | None, measure: Measure) -> str:
    def signed(value: float) -> str:
        return f"{100 * value:+.1f}" if measure.percent else f"{value:+.3f}" if abs(value) < 10 else f"{value:+.4g}"

    if gain is None:
        return ""
    value = signed(gain.value) + " points" * measure.percent
    return value if gain.low is None or gain.high is None else f"{value} ({signed(gain.low)} to {signed(gain.high)})"


def _plot(found: SiteComparison, joined: list[Kind]) -> bytes:
    better = "right" if found.measure.higher_is_better else "left"
    label = f"{found.measure.words}, less that of the site's own model (further {better} is better)"
    with plots.drawing("", label, "", (8.5, min(1.2 + 0.45 * len(found.sites), 30))) as (axes, png):
        for number, kind in enumerate(joined):
            gains = [(place + 0.2 * number, site.gains[kind]) for place, site in enumerate(found.sites.values())]
            known = [(gain.value, place) for place, gain in gains if gain]
            axes.plot([x for x, _ in known], [y for _, y in known], "o", color=f"C{number}", label=HEADINGS[kind])
            for place, gain in gains:
                if gain and gain.low is not None and gain.high is not None:
                    axes.hlines(place, gain.low, gain.high, color=f"C{number}")
        axes.axvline(0, color="#525b6b", linestyle=":")
        axes.set_yticks(range(len(found.sites)), [name[:30] for name in found.sites])
        axes.set_ylim(len(found.sites) - 0.4, -0.5)
        if found.measure.percent:
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        plots.legend_beside(axes)
    return png.getvalue()


def _method(found: SiteComparison) -> Iterator[str]:
    if found.shares_test:
        yield "The sites have no test examples of their own, so each is scored on the common test set."
    else:
        yield "At each site, every model is scored on that site's own test patients."
    yield (
        "The models have the same preprocessing, first weights and settings. A site that trains alone takes at least as"
        " many steps as the federation does. “Pooled” trains on all the sites' data in one place."
    )
    unit = "patient" if found.knows_patients else "example, since the data has no patient ids"
    yield f"Brackets hold a 95% interval for one site's gain, paired by {unit}. One interval in twenty misses."
    if found.seeds == 1:
        yield "Each model was trained once, so the intervals leave out the luck of training. --seeds 5 adds it."
    else:
        yield f"Figures are means over {found.seeds} trainings, and the intervals include their spread."
    if "private" not in found.kinds:
        yield "The config gives no guarantee, so no private federation was trained. --private names a config for one."
    else:
        yield "The private federation reads the data by the noisy statistics that its guarantee allows."
    if found.shares_settings:
        yield (
            "The other models train with the private one's settings and clip, but without its noise. For a fairer test,"
            " give --config settings without privacy, and the private ones as --private."
        )
