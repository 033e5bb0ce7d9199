"""`report.html`: one self-contained page for a run, a comparison of runs, or an audit."""

import base64
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from fl_lightning.app.reports import comparison, evidence, examples, lead, plots, words
from fl_lightning.app.reports.scores import main_score
from fl_lightning.app.reports.tables import short
from fl_lightning.app.run.folder import RunFolder, output_file
from fl_lightning.engine.api.results import Verdict
from fl_lightning.files import write_file
from fl_lightning.privacy.statement import ADVERSARIES
from fl_lightning.text import say

log = logging.getLogger(__name__)


def run_verdict(summary: Mapping[str, Any]) -> str:
    """A run in a few sentences: what leaks, what was not tested, and what is proven."""
    results = evidence.attack_results(summary).values()
    sentences = [] if summary["finished"] else [f"Stopped after round {summary['round']}."]
    sentences += words.refuted([f"{result.name} refuted it" for result in evidence.refutations(summary)])
    leaks = [result for result in results if result.verdict is Verdict.LEAKS]
    if leaks:
        for adversary in dict.fromkeys(result.adversary for result in leaks):
            leaked = dict.fromkeys(result.leaked for result in leaks if result.adversary is adversary)
            sentences.append(f"It leaks {words.listed(list(leaked))} to {evidence.WHO[adversary]}.")
    elif any(result.verdict is Verdict.NOT_BROKEN for result in results):
        sentences.append("Not broken by these attacks, which proves nothing.")
    elif not any(result.is_scored for result in results):
        sentences.append("No attack was scored.")
    sentences += words.not_tested(evidence.not_run({result.name: result.as_dict() for result in results}))
    stated = [_guarantee(statement) for statement in evidence.statements(summary) if statement["epsilon"] is not None]
    if "examined" in summary:
        return " ".join([*sentences, "No epsilon is stated, since the training was not seen."])
    if stated and evidence.is_seeded(summary):
        stated.append(words.SEEDED)
    return " ".join(sentences + (stated or ["It has no privacy guarantee."]))


def _guarantee(statement: Mapping[str, Any]) -> str:
    epsilon, delta, unit = f"Epsilon {statement['epsilon']:.3g}", f"{statement['delta']:g}", statement["unit"]
    if not statement["proven"]:
        return (
            f"{epsilon} is no guarantee: its delta, {delta}, is not known to be below one over the number of {unit}s."
        )
    who = ADVERSARIES[statement["against"]]
    holds = words.proven(seeded=True) if statement.get("seeded") else "is proven"
    return f"{epsilon} {holds} at delta {delta} for one {unit}, against {who}."


def page(
    title: str,
    runs: Mapping[str, RunFolder],
    *,
    summaries: Mapping[str, Any] | None = None,
    images: bool | None = None,
    **audit: Any,
) -> bytes:
    """A page on some runs.

    Args:
        title: The heading.
        runs: The folders, by label.
        summaries: What to show in place of each folder's own summary, such as its mean over seeds.
        images: Whether to show the clients' examples. None: as each run's config says.
        audit: The audit's own parts of the page, if this is one.
    """
    summaries = summaries or {label: folder.read_summary() for label, folder in runs.items()}
    shown = {label for label, folder in runs.items() if examples.may_show(folder, summaries[label], images)}
    pictures = {label: examples.pictures_of(folder, most=6 if len(runs) == 1 else 1) for label, folder in runs.items()}
    answers = {label: list(folder.media.glob(f"{examples.PREDICTIONS}.png")) for label, folder in runs.items()}
    hidden = [label for label in runs if (pictures[label] or answers[label]) and label not in shown]
    withheld = _where_pictures_are([runs[label] for label in hidden])
    if withheld:
        log.info(withheld)
    views = [
        {
            "label": label,
            "summary": summaries[label] if label in shown else examples.without_rebuilt_text(summaries[label]),
            "verdict": run_verdict(summaries[label]),
            "attacks": evidence.attack_results(summaries[label]),
            "figures": lead.key_figures(summaries[label]),
            "ranked": (ranked := lead.strongest_first(summaries[label])),
            "attack_subjects": [f"{result.title} ({result.name})" for result in ranked],
            "statements": evidence.statements(summaries[label]),
            "config": folder.config.read_text(encoding="utf-8"),
            "grids": pictures[label] if label in shown else [],
            "predictions": [path.read_bytes() for path in answers[label] if label in shown],
        }
        for label, folder in runs.items()
    ]
    score = main_score(summaries.values())
    return rendered(
        "report.html",
        title=title,
        runs=views,
        attacks=comparison.attacks_in(summaries.values()),
        epsilons=comparison.epsilon_metrics(summaries.values()),
        score=score,
        curves=_curves(runs, score),
        trade_off=comparison.trade_off(summaries) if len(runs) > 1 else None,
        withheld=withheld,
        audit=audit,
        meanings={name: measure.meaning for name, measure in words.MEASURES.items() if measure.meaning},
    )


def rendered(template: str, **parts: Any) -> bytes:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("fl_lightning.app.reports"), autoescape=True)
    environment.filters |= {"inline": _inline, "short": short, "verdict": words.verdict, "detail": words.detail}
    environment.filters["score_name"] = lambda score: words.capitalized(words.score_name(score))
    return environment.get_template(template).render(**parts).encode(errors="backslashreplace")


def _where_pictures_are(folders: Sequence[RunFolder]) -> str | None:
    if not folders:
        return None
    place = f"{folders[0].path.resolve().name}/media" + ", and in each other run's media folder" * (len(folders) > 1)
    return (
        f"The page holds none of the clients' examples, original or rebuilt. The pictures are in {place}. To include"
        " them, set report.images=true, or run `fl-lightning report --images` on a run's folder."
    )


def _curves(runs: Mapping[str, RunFolder], score: str) -> dict[str, bytes]:
    if len(runs) == 1:
        (folder,) = runs.values()
        names = (*plots.NAMES, *folder.read_summary().get("charts", ()))
        drawn = {
            name: path.read_bytes()
            for name in names
            if re.fullmatch(r"[\w -]+", name) and (path := folder.media / f"{name}.png").exists()
        }
        return drawn or plots.run_plots(folder.read_history())  # Most of an audit's trials draw none themselves.
    lines = {label: (folder.read_history(), score) for label, folder in runs.items()}
    return {score: png} if (png := plots.score_curves(score, lines)) else {}


def runs_page(folders: Sequence[RunFolder], *, images: bool | None = None) -> bytes:
    names = [folder.path.resolve().name for folder in folders]
    labels = names if len(set(names)) == len(names) else [str(folder.path) for folder in folders]
    return page(
        f"Run {names[0]}" if len(folders) == 1 else f"{len(folders)} runs compared",
        dict(zip(labels, folders, strict=True)),
        images=images,
    )


def compare(paths: Sequence[str], output: str | None, *, images: bool | None = None) -> None:
    folders = [RunFolder.existing(path) for path in paths]
    content = runs_page(folders, images=images)
    write_file(target := output_file(output, "report.html"), content)
    say(f"The report is {target}")
    evidence.raise_if_refuted({str(folder.path): folder.read_summary() for folder in folders})


def _inline(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
