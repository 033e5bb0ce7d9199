"""Writes a recommendation to its folder, to W&B and to the terminal."""

import shlex
from pathlib import Path

from fl_lightning.app.approval.gains import SiteGains
from fl_lightning.app.approval.page import approval_page
from fl_lightning.app.config.files import to_yaml
from fl_lightning.app.config.schema import Config
from fl_lightning.app.recommend.result import STORED, Recommendation, config_of
from fl_lightning.app.reporters.terminal import console, print_table
from fl_lightning.app.reporters.weights_and_biases import log_audit
from fl_lightning.app.reports import evidence, words
from fl_lightning.app.reports.assessment import Assessment
from fl_lightning.app.run.folder import json_bytes
from fl_lightning.errors import RunError
from fl_lightning.files import write_file
from fl_lightning.text import say

RECIPE, NEAREST = "recipe.yaml", "nearest.yaml"
MODELS = {
    "scattering": "a linear model on fixed wavelet features",
    "linear": "a linear model",
    "pixelwise": "a small model on fixed filters",
}


def publish(found: Recommendation, gains: SiteGains | None, config: Config, root: Path) -> None:
    """Ends in a `RunError` unless every requirement is met. Only then is there a `recipe.yaml`."""
    recipe = found.recipe
    for name in (RECIPE, NEAREST):
        (root / name).unlink(missing_ok=True)
    file = root / (RECIPE if found.is_met else NEAREST)
    if recipe is not None:
        write_file(file, to_yaml(recipe).encode())
    assessment = _assessment(found)
    stored = found.as_stored() | {"verdict": assessment.headline, "cells": assessment.cells}
    write_file(root / STORED, json_bytes(stored))
    write_file(root / "report.html", approval_page(found, assessment, gains, config, file))

    header = ["Requirement", "Met", "Found"]
    table = [[check.wanted, "yes" if check.met else "NO", check.found] for check in found.checks]
    # Where W&B may not have the table, it gets the epsilon alone: every score here is of a run made for the report.
    stated = {name: value for name, value in found.summary.items() if name == "privacy" or name.endswith("/epsilon")}
    log_audit(config, root, header, table, [assessment.headline], {"The recipe": stated})
    if table:
        print_table(table, header)
    for line in (assessment.headline, assessment.description, found.search.sentence):
        console().print(line)
    say(f"The report is {root / 'report.html'}")
    evidence.raise_if_refuted({"the recipe": found.summary})
    if not found.is_met:
        nearest = f"the nearest is {file}" if recipe else found.failure
        raise RunError(f"nothing that was tried meets the requirements; {nearest}")
    if not found.search.is_free:
        say(f"Only {RECIPE} may leave this folder. No epsilon covers the report, or the scores above.")
    say(f"Train it with: fl-lightning train --config {shlex.quote(str(file))}")


def _assessment(found: Recommendation) -> Assessment:
    description = ""
    if found.recipe is not None:
        config = config_of(found.recipe)
        model = MODELS.get(name := words.model_name(config), f"the model {name}")
        description = (
            f"It trains {model} for {config.federation.rounds} rounds, and protects it with noise"
            f" ({found.mechanism}). Figures are test-set means of {len(found.seeds)} fresh runs. The report compares"
            f" them with “unprotected”, the best of {found.baseline_trials} trials of the same models without noise."
        )
    return Assessment(
        subject="This recipe" if found.is_met else "The nearest recipe",
        description=description,
        checks=found.checks,
        summary=found.summary,
        baseline=found.baseline,
        cells=found.audit.own["cells"] if found.audit else {},
        held_out=found.held_out,
        failure=found.failure,
    )
