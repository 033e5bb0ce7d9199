"""An audit of a stranger's attacks, defences and algorithms. The shipped attacks are left out, for speed."""

import json
import statistics
from pathlib import Path

import pytest
import yaml

from fl_lightning.app.audit import columns
from fl_lightning.app.audit.plan import AuditPlanner
from fl_lightning.app.config.files import load_layers, merged
from fl_lightning.app.config.schema import Config
from helpers import SMALL, rows, summary

STRANGER = '''
from dataclasses import dataclass
from fl_lightning import *


class OldStyle(FederatedCallback):
    """Written for the released API. It leaks with seed 1 alone, and only in the first round."""

    contract = Contract(Stage.RECEIVE, attack=True)

    def on_federation_start(self, setup):
        self.seed = setup.streams.seed

    def on_receive(self, update, server):
        return 1

    def on_score(self, scoring):
        scoring.log("leaks", int(self.seed == 1 and scoring.round == 1))


class Picky(FederatedCallback):
    contract = Contract(Stage.RECEIVE, attack=True)

    def on_federation_start(self, setup):
        if setup.ledger.statements():
            raise NotApplicableError("it cannot read noise")

    def on_score(self, scoring):
        scoring.log("share", 0.25)

    def attack_results(self, metrics):
        if metrics:
            common = {"adversary": Adversary.EAVESDROPPER, "leaked": "<i>ages", "verdict": Verdict.NOT_BROKEN}
            yield AttackResult(name="picky_ages", amount=metrics["share"], floor=0.25, needs_control=False, **common)


class Refuter(FederatedCallback):
    contract = Contract(Stage.RECEIVE, attack=True, tests_guarantee=True)

    def attack_results(self, metrics):
        common = {"adversary": Adversary.CURIOUS_SERVER, "leaked": "bits", "verdict": Verdict.LEAKS}
        yield AttackResult(name="refuter", refutes_guarantee=True, detail="epsilon is 99", **common)


@dataclass(kw_only=True, eq=False)
class Noise(FederatedCallback):
    contract = Contract(Stage.CLIP, needs={Capability.UPDATE_CLIPPING, Capability.NO_BUFFERS})
    delta: float = 1e-5

    def on_federation_start(self, setup):
        claim = Claim(mechanism="noise", unit="client", neighbouring="zero out", against="server", delta=self.delta)
        setup.ledger.open(self.key, claim)

    def on_upload(self, message, turn):
        noise = turn.streams.private(self.key, turn.client).normal_like(message.values)
        message.values = 0.01 * (message.values / message.values.norm().clamp(min=0.01) + noise)

    def on_commit(self, commit):
        commit.ledger.spend(self.key, Gaussian(1.0, 1.0, 1))


class Median(FederatedCallback):
    contract = Contract(algorithm=True)

    def on_aggregate(self, updates, server):
        return updates.median(0).values
'''


def own(name, **init_args):
    return {"class_path": f"stranger.{name}", "init_args": init_args}


@pytest.fixture
def write(monkeypatch):
    monkeypatch.setattr(columns, "shipped_attacks", dict)
    Path("stranger.py").write_text(STRANGER)

    def write(callbacks, **audit):
        Path("mine.yaml").write_text(yaml.safe_dump({"callbacks": callbacks, "audit": audit}, sort_keys=False))
        return "--config", "mine.yaml", *SMALL, "output_dir=audit"

    return write


def planned(*overrides):
    config = Config.from_dict(merged(load_layers(["mine.yaml"], [*SMALL, *overrides])))
    planner = AuditPlanner(config)
    return {row.name: row for row in (*planner.given_rows(), *map(planner.planned_or_refused, planner.default_rows()))}


def test_a_strangers_attacks_and_defence_get_their_columns_rows_and_verdicts_over_seeds(write, cli):
    setups = {"my/noise": {"noise": own("Noise")}, "again": {"noise": own("Noise")}}
    options = write({"old": own("OldStyle"), "picky": own("Picky")}, setups=setups, defaults=False, seeds=2)
    status, output = cli("audit", *options, "--fail-if", "leaks:picky_ages")
    assert status == 0 and "4 trials" in output, output
    none, noisy, again = json.loads(Path("audit/audit.json").read_text())["setups"]
    assert none["cells"]["old"]["verdict"] == "leaks" and "in 1 of 2 seeds" in none["cells"]["old"]["detail"]
    assert none["cells"]["picky_ages"]["verdict"] == "not broken by these attacks"
    assert (noisy["cells"]["picky_ages"]["verdict"], noisy["failure"]) == ("does not apply", None)
    assert noisy["name"] == "my/noise" and noisy["seeds"] == again["seeds"]
    assert noisy["epsilon"] == summary(Path("audit", noisy["seeds"][0]["folder"]))["privacy"][0]["epsilon"]
    accuracies = [summary(f"audit/{name}")["global/accuracy"] for name in ("none", "none-seed1")]
    assert (none["accuracy"], none["accuracy_std"]) == (statistics.mean(accuracies), statistics.stdev(accuracies))
    assert "Eavesdropper: <i>ages" in rows("audit", "audit.csv")[0]
    page = Path("audit/report.html").read_text(encoding="utf-8")
    assert page.index("Every defence compared") < page.index("What was asked")
    assert "<i>" not in page and "(delta 1e-05)" in page

    status, output = cli("audit", "--resume", "audit", "--fail-if", "leaks:old", "--fail-if", "global/accuracy<0.99")
    assert status == 1
    assert f"global/accuracy is {accuracies[0]:.6g} with seed 0" in output
    assert "old leaks" in output


def test_a_refuted_guarantee_fails_the_audit_and_proves_nothing(write, cli):
    options = write({"noise": own("Noise"), "old": own("OldStyle"), "refuter": own("Refuter")}, defaults=False)
    status, output = cli("audit", *options)
    audit = json.loads(Path("audit/audit.json").read_text())
    assert status == 1 and "refuted the guarantee of: Your config (refuter)" in output
    assert audit["verdict"][0].startswith("THE GUARANTEE IS FALSE") and audit["recommended"] is None
    assert audit["setups"][1]["cells"]["old"]["verdict"] == "not broken by these attacks"
    assert cli("report", "audit/own-refuter")[0] == 1


def test_algorithms_stay_in_every_row_and_equal_setups_share_their_trials(write, monkeypatch):
    monkeypatch.setattr("fl_lightning.app.audit.plan.EPSILONS", ())
    write({"median": own("Median"), "quantization": {"bits": 8}}, setups={"plain": {}})
    found = planned()
    assert all("median" in trial.config["callbacks"] for row in found.values() for trial in row.trials)
    assert list(found["none"].trials[0].config["callbacks"]) == ["median"]
    assert found["quantization"].trials == found["own"].trials != found["none"].trials == found["plain"].trials
    assert not found["secure_aggregation"].trials and "cannot run with" in str(found["secure_aggregation"].refusal)


def test_an_audit_trains_on_the_users_own_split(write):
    write({}, defaults=False)
    (trial,) = planned()["none"].trials
    assert trial.config["data"] == Config.from_dict(merged(load_layers([], SMALL))).as_dict()["data"]
    assert trial.config["data"]["client_test_fraction"] == 0


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--fail-if=auc_drop>0.03", "unknown metric 'auc_drop'"),
        ("--fail-if=global/acuracy<0.9", "did you mean 'global/accuracy'"),
        ("--fail-if=imprint/recoverd>0", "did you mean 'imprint/recovered'"),
        ("--fail-if=leaks:nobody", "cannot read --fail-if"),
        ("audit.setups.a.imprint={}", "imprint is an attack"),
        ("audit.setups.a.dp_sdg={}", "did you mean 'dp_sgd'"),
        ("audit.setups.a.quantization.bits=0", "audit.setups.a.quantization.bits must be"),
        ("audit.setups.own.shuffle={}", "has a row of that name"),
        ("audit.setups.a=3", "must be a mapping"),
        ("audit.seeds=0", "at least 1"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(argument, cause, write, cli):
    status, output = cli("audit", *write({}), argument)
    assert status == 2 and cause in output and not Path("audit").exists(), output
