"""Sums an examination up, and writes it into a folder in the form of a training run's."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from fl_lightning.app.audit.columns import declared_results
from fl_lightning.app.examine.case import Case
from fl_lightning.app.examine.host import RecordedFederation
from fl_lightning.app.examine.selection import Selection
from fl_lightning.app.reporters.terminal import print_findings
from fl_lightning.app.reports import plots
from fl_lightning.app.reports.page import page
from fl_lightning.app.reports.tables import csv_bytes
from fl_lightning.app.run.folder import RunFolder, json_bytes
from fl_lightning.app.run.summary import summarize
from fl_lightning.engine.api.callback import FederatedCallback
from fl_lightning.engine.api.reporting import Finding
from fl_lightning.engine.api.results import Verdict
from fl_lightning.engine.api.victims import Victims
from fl_lightning.engine.round.outcome import finding_of, outcome_of
from fl_lightning.errors import NotApplicableError
from fl_lightning.files import write_file
from fl_lightning.privacy.ledger import Ledger
from fl_lightning.text import say

ABOUT_A_SIMULATION = ("Privacy", "Cost")
"""A training run's lines that an examination cannot write."""


def summary_of(federation: RecordedFederation, selection: Selection, source: str) -> dict[str, Any]:
    case = federation.case
    doubts = {attack.key: case.doubt or _left_out(attack, case) for attack in federation.attacks}
    outcome = outcome_of(federation.history, federation.attacks, Ledger(), "recording", doubts)
    for attack in (attack for attack in selection.attacks if attack.key in federation.left_out):
        error = federation.left_out[attack.key]
        verdict = Verdict.DOES_NOT_APPLY if isinstance(error, NotApplicableError) else Verdict.FAILED
        reason = str(error).removeprefix(f"{attack.key}: ")
        results = [replace(result, verdict=verdict, detail=reason) for result in declared_results(attack)]
        outcome.attacks += results
        outcome.findings += map(finding_of, results)
    summary = summarize(replace(outcome, task=federation.evaluator.task), finished=True)
    found = [finding for finding in summary["findings"] if finding["subject"] not in ABOUT_A_SIMULATION]
    if case.data.test is None:
        found = [finding for finding in found if finding["subject"] != "Global model"]
    opening = [Finding("Recording", _contents(federation, source)), *_treatment(federation, selection)]
    findings = [*map(asdict, opening), *found, *map(asdict, _limits(federation, selection))]
    task = case.data.task if len(case.data.clients[0]) else None
    classes = task.objective.facts(None).get("classes", ()) if task else ()
    return summary | {"findings": findings, "examined": source, "clients": dict(case.numbers), "classes": classes}


def publish(folder: RunFolder, summary: Mapping[str, Any], history: plots.History, images: bool | None) -> None:
    names = list(dict.fromkeys(name for row in history for name in row))
    write_file(folder.metrics, csv_bytes(names, ([row.get(name) for name in names] for row in history)))
    write_file(folder.summary, json_bytes(summary))
    for name, png in plots.run_plots(history).items():
        write_file(folder.media / f"{name}.png", png)
    title = f"Examination of {summary['examined']}"
    write_file(folder.path / "report.html", page(title, {folder.path.resolve().name: folder}, images=images))
    print_findings(summary)
    say(f"Results are in {folder.path}")


def _left_out(attack: FederatedCallback, case: Case) -> str | None:
    """Real sites have settings of their own, so one that was not attacked may be the weakest."""
    clients = len(case.numbers)
    for victims in () if case.recording.is_ours else vars(attack).values():
        if isinstance(victims, Victims) and victims.client is None and victims.most < clients:
            return f"it took only {victims.most} of {clients} clients; examine each with examine.client"
    return None


def _contents(federation: RecordedFederation, source: str) -> str:
    updates, numbers = federation.case.recording.updates, federation.case.numbers
    rounds = len({update.entry.round for update in updates})
    counts = _counted(len(updates), "update"), _counted(len(numbers), "client"), _counted(rounds, "round")
    text = "{}: {} of {} in {}.".format(source, *counts)
    renamed = [f"client {number} is {name}" for name, number in numbers.items() if name != str(number)]
    remarks = dict.fromkeys(remark for update in updates for remark in update.entry.remarks or ())
    return " ".join([text + (f" Below, {', '.join(renamed[:20])}." if renamed else ""), *remarks])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _treatment(federation: RecordedFederation, selection: Selection) -> list[Finding]:
    """What was done with the config's data and defences."""
    case, applied, sentences = federation.case, [defence.key for defence in selection.defences], []
    if applied:
        sentences.append(f"Applied to the recorded updates: {', '.join(applied)}. Each broadcast stays as recorded.")
    if selection.in_training:
        sentences.append(
            f"Not applied, since they act during training: {', '.join(selection.in_training)}. The updates hold"
            " whatever their training did."
        )
    recorded_before = case.recording.updates[0].entry.defences or ()
    if lacking := [key for key in recorded_before if key not in (*applied, *selection.in_training)]:
        sentences.append(f"The run had {', '.join(lacking)}, and this config does not. It recorded before each upload.")
    doubt = [f"An attack that finds nothing counts as not tested, since {case.doubt}."] if case.doubt else []
    texts = {"Data": " ".join([*case.remarks, *doubt]), "Defences": " ".join(sentences)}
    return [Finding(subject, text) for subject, text in texts.items() if text]


def _limits(federation: RecordedFederation, selection: Selection) -> list[Finding]:
    reasons = []
    if selection.active:
        reasons.append(f"Attacks that take part in training need `audit`: {', '.join(selection.active)}")
    if selection.rounds and len(selection.rounds) < len(federation.rounds):
        listed = ", ".join(map(str, selection.rounds[:20])) + ", ..." * (len(selection.rounds) > 20)
        reasons.append(f"Attacks on single updates take rounds {listed}; callbacks.NAME.rounds chooses others")
    not_run = [Finding("Not run", ".\n".join(reasons) + ".")] if reasons else []
    return [*not_run, Finding("Privacy", "No epsilon is stated, since the training was not seen.")]
