"""The `deploy` command: from a config to a folder that a framework's own tools run."""

import importlib
import importlib.util
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fl_lightning.app.config.files import load_layers, merged
from fl_lightning.app.config.schema import Config
from fl_lightning.app.deploy import checks, rehearsal
from fl_lightning.app.deploy.budget import HALTED
from fl_lightning.app.deploy.coordinator import STOPPED
from fl_lightning.app.deploy.recipe import Recipe, write_recipe
from fl_lightning.app.deploy.site import Participation, budget_of
from fl_lightning.app.deploy.site_settings import SiteSettings
from fl_lightning.app.reporters.terminal import print_table
from fl_lightning.app.run import assembly
from fl_lightning.app.run.folder import RunFolder
from fl_lightning.engine.allowance import PlansGuarantee
from fl_lightning.engine.hosts.host import Host
from fl_lightning.errors import RunError, UserError
from fl_lightning.files import read_json, write_file
from fl_lightning.tasks import Objective, Task
from fl_lightning.text import say

log = logging.getLogger(__name__)


def deploy(
    configs: Sequence[str],
    overrides: Sequence[str],
    *,
    framework: str,
    output: str,
    rehearse: bool,
    sites: Sequence[str] | None,
    timeout: float,
    min_sites: int,
) -> None:
    config, folder = Config.from_dict(merged(load_layers(configs, overrides))), Path(output).expanduser().resolve()
    launch: Any = importlib.import_module(f"fl_lightning.frameworks.{framework}.launch")
    if RunFolder(folder).is_used():
        raise UserError(f"{folder} already exists and is never overwritten; choose another --output")
    if rehearse and importlib.util.find_spec(launch.PACKAGE) is None:
        raise UserError(f"--rehearse needs {launch.NAME}; run pip install -e '.[{framework}]' in the checkout")
    assembly.check_names(config)
    checks.check_config(config, has_masks=launch.HAS_MASKS, rehearses=rehearse)
    simulation = assembly.prepared(config, assembly.build_data(config))
    names = _site_names(sites, simulation, rehearses=rehearse)
    if max(min_sites, config.federation.clients_per_round or 0) > len(names):
        raise UserError(f"--min-sites and federation.clients_per_round cannot be above the {len(names)} sites")
    checks.check_sites_apart(simulation)
    checks.check_uploads(config, simulation)

    recipe = write_recipe(folder / "recipe", config, simulation, names)
    options = {"recipe": str(folder / "recipe"), "output": str(folder / "result"), "timeout": timeout}
    launch.write(folder / launch.FOLDER, options := options | {"min_sites": min_sites})
    budget = _budget_for(simulation, config.federation.rounds)
    _write_pages(folder, framework, recipe=recipe, budget=budget, options=options, config=config)
    say(f"The deployment is in {folder}; README.md there has the steps for the coordinator and for each site.")
    if not config.secure_noise:
        log.warning("Its noise is seeded, so a real site refuses it. Deploy again without secure_noise=false.")
    if rehearse:
        homes = rehearsal.write_sites(folder / "stage", folder / "recipe", names, budget, config, simulation)
        log.info("Rehearsing with %d sites on 127.0.0.1; the logs are in %s", len(names), folder / "stage")
        with rehearsal.Stage(folder / "stage") as stage:
            launch.rehearse(stage, homes, options | {"output": str(folder / "rehearsal")})
        _report(RunFolder(folder / "rehearsal"), folder / "stage", simulation.evaluator.task)


def check_site(path: str) -> None:
    """Reads a site's data as each of its recipes says, and shows its budget. Nothing is spent or sent."""
    settings = SiteSettings.read(Path(path).expanduser())
    budget, rows = budget_of(settings), [("Site", settings.name)]
    with budget.locked():
        for folder in settings.recipes:
            recipe = Recipe.open(settings.path(folder))
            batching = Participation(settings, recipe, budget, reads_anew=True).remote.batching
            patients = "" if batching.patients is None else f" of {int(batching.patients.max()) + 1} patients"
            rows.append((folder, f"Recipe {recipe.digest[:12]}: {batching.records} training records{patients}."))
        spent = "No limit."
        if (limit := settings.budget) is not None:
            spent = f"Epsilon {budget.epsilon():.4g} of {limit.epsilon:g} is spent, for each {limit.unit}."
    if (halted := budget.folder / HALTED).exists():
        rows.append(("Halted", f"A step has failed, and {halted} has the cause. Delete it to answer again."))
    print_table([*rows, ("Budget", spent), ("State and log", str(budget.folder))])


def _site_names(given: Sequence[str] | None, simulation: Host, *, rehearses: bool) -> list[str]:
    clients = len(simulation.data.clients)
    names = list(given or simulation.data.reported_sites or (f"site-{number + 1}" for number in range(clients)))
    if len(set(names)) < len(names) or not all(names):
        raise UserError(f"--sites needs a different name for each site, got {','.join(names)}")
    if rehearses and len(names) != clients:
        raise UserError(f"--sites names {len(names)} sites, but the data to rehearse on has {clients} clients")
    return names


def _budget_for(simulation: Host, rounds: int) -> dict[str, Any] | None:
    """What one run costs a site like the smallest here. None: no guarantee that a site can count is planned."""
    setup = simulation.setup
    smallest = min(setup.batchings, key=lambda batching: batching.records)
    for callback in simulation.callbacks:
        if callback.key in setup.ledger and isinstance(callback, PlansGuarantee):
            claim, plan = (
                setup.ledger.statement(callback.key),
                callback.planned_guarantee(setup.cohorts, smallest, rounds),
            )
            if plan is not None and claim.epsilon is not None and not setup.ledger.trusts_server(callback.key):
                # A site gets no credit for being sampled.
                everyone = replace(setup.cohorts, size=setup.cohorts.clients)
                epsilon = (callback.planned_guarantee(everyone, smallest, rounds) or plan).epsilon
                limit = {"epsilon": math.ceil(round(epsilon * 100, 6)) / 100, "delta": claim.delta}
                return limit | {"unit": claim.unit, "against": claim.against}
    return None


def _write_pages(folder: Path, framework: str, **values: Any) -> None:
    loader = PackageLoader("fl_lightning.frameworks", "templates")
    pages = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    for name, template in (("README.md", f"{framework}.md"), ("site.yaml", "site.yaml")):
        write_file(folder / name, pages.get_template(template).render(framework=framework, **values).encode())


def _report(result: RunFolder, stage: Path, task: Task | None) -> None:
    if (result.path / STOPPED).exists():
        raise RunError(f"{(result.path / STOPPED).read_text(encoding='utf-8').strip()}. The logs are in {stage}")
    if not result.summary.exists():
        raise RunError(f"the rehearsal ended without a result; see the logs in {stage}")
    summary: Mapping[str, Any] = read_json(result.summary)
    objective = task.objective if task else Objective()
    scored = {name: site["scores"] for name, site in summary["sites"].items() if site["scores"]}
    rows = [(f"Site {name}", objective.describe(_measured(scores))) for name, scores in scored.items()]
    guarantees = [statement["sentence"] for statement in summary["privacy"]] or ["No guarantee."]
    print_table([*rows, *(("Privacy", sentence) for sentence in guarantees)])
    for home in stage.glob("site-*/examples.pt"):
        home.unlink()
    say(f"The rehearsal's model is in {result.path}")


def _measured(scores: Mapping[str, float | None]) -> dict[str, float]:
    """JSON has null for what is not a number."""
    return {name: math.nan if value is None else value for name, value in scores.items()}
