import pytest

from fl_lightning import Adversary, AttackResult, Verdict
from fl_lightning.app.audit import gates, verdicts
from fl_lightning.app.audit.rows import figures_of
from fl_lightning.app.reports import comparison, evidence
from fl_lightning.app.reports.page import run_verdict


def result(verdict, amount=0.1, **more):
    common = {"name": "mine", "adversary": Adversary.CURIOUS_SERVER, "leaked": "images", "floor": 0.05}
    return AttackResult(verdict=verdict, amount=amount, **common | more).as_dict()


def run(*attacks, **statement):
    stated = {"epsilon": 2.19, "delta": 1e-5, "against": "server", "unit": "record", "sentence": ""} | statement
    return {"finished": True, "attacks": list(attacks), "privacy": [stated] if statement else []}


def row(**verdict_by_column):
    cells = {
        name: {"verdict": verdict, "adversary": "curious server", "leaked": name.split("_")[0]}
        for name, verdict in verdict_by_column.items()
    }
    return {"cells": cells}


@pytest.mark.parametrize(
    ("statement", "is_proven"),
    [({"proven": True}, True), ({"proven": False, "delta": 0.9}, False), ({"delta": 0.9}, False), ({"delta": 0}, True)],
)
def test_only_a_proven_statement_is_called_proven_or_passes_a_gate(statement, is_proven):
    summary = run(result(Verdict.NOT_BROKEN), **statement)
    gated = summary | figures_of(summary)
    assert (verdicts.cell("mine", summary, None, {})["verdict"] == "proven") == is_proven
    assert ("is proven" in run_verdict(summary)) == is_proven and "delta" in run_verdict(summary)
    assert [gates.parse_condition(text)(gated) for text in ("unproven", "epsilon>8")] == [not is_proven] * 2


def test_a_gate_does_not_pass_on_what_was_not_attacked():
    def meets(text, cells):
        return gates.parse_condition(text, cells["cells"])(cells)

    absent, held = verdicts.DOES_NOT_APPLY, verdicts.NOT_BROKEN
    assert meets("leaks", row(images_one=absent))
    assert meets("leaks:images_one", row(images_one=absent, labels=held))
    assert meets("leaks:images_one", row(images_one=absent, images_sum=verdicts.LEAKS))
    assert not meets("leaks:images_one", row(images_one=absent, images_sum=held))
    assert not meets("leaks", row(images_one=absent, labels=held))


def test_a_leak_or_a_failure_in_one_seed_outweighs_the_others():
    held, leaked = run(result(Verdict.NOT_BROKEN, 0.1)), run(result(Verdict.LEAKS, 0.4))
    found = evidence.attack_results(evidence.over_seeds([held, leaked, held]))["mine"]
    assert (found.verdict, found.amount) == (Verdict.LEAKS, pytest.approx(0.2))
    failed = evidence.over_seeds(
        [run(result(Verdict.NOT_BROKEN), proven=True), run(result(Verdict.FAILED, None), proven=True)]
    )
    assert verdicts.cell("mine", failed, None, {})["verdict"] == "failed"
    assert evidence.over_seeds([run(epsilon=1.0), run(epsilon=3.0)])["privacy"][0]["epsilon"] == 3


def test_tables_and_plots_show_a_leak_in_which_nothing_was_rebuilt():
    figures = {"worst/leaks": 1, "worst/recovered": 0.0, "worst/reidentified": 0.9, "reidentified_floor": 0.02}
    summary = {f"imprint/{name}": value for name, value in figures.items()}
    (panel,) = comparison.panels({"slight noise": summary})
    assert panel.points == {"slight noise": comparison.Point(0.9, 0.02, leaks=True)}
    assert evidence.brief(evidence.attack_results(summary)["imprint"]) == "leaks: 0.9 (floor 0.02)"
