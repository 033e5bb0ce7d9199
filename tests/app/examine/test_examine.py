import copy
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fl_lightning import UserError
from fl_lightning.app.examine.explanation import scale_of
from fl_lightning.app.examine.weights import own_names
from fl_lightning.datamodules import NamedDataModule
from fl_lightning.recording import Recorder
from fl_lightning.toolkit.data import ArraySamples
from helpers import ROOT, SMALL, classifier, digits, rows, summary

NETWORK = """
from torch import nn


class Net(nn.Sequential):
    def __init__(self, pixels=64):
        super().__init__(nn.Linear(pixels, 256), nn.ReLU(), nn.Linear(256, 10))
"""
SEGMENTER = """
import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset


class Segmenter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Conv2d(1, 2, 3, padding=1)

    def forward(self, scans):
        return self.net(scans)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Scans(L.LightningDataModule):
    def train_dataloader(self):
        scans = torch.rand(200, 1, 8, 8)
        return DataLoader(TensorDataset(scans, (scans[:, 0] > 0.5).long()), 32)

    val_dataloader = train_dataloader
"""
SITES = f"""{NETWORK}
import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset


class Sites(L.LightningDataModule):
    def loader(self, seed, size):
        rows = torch.rand(size, 64, generator=torch.Generator().manual_seed(seed))
        return DataLoader(TensorDataset(rows, torch.arange(size) % 10), 32)

    def train_dataloader(self):
        return [self.loader(site, 2 + (site == 17)) for site in range(18)]

    def val_dataloader(self):
        return self.loader(99, 200)
"""
ONE_ATTACK = "callbacks.gradient_inversion=null", "callbacks.eavesdropper=null", "callbacks.membership=null"
NO_SEARCH = "callbacks.analytic_inversion.searches=0"
OWN_MODEL = "model.class_path=strangers_network.Net"


def step(network, inputs, labels):
    """As a stranger's script does it: flattened outside the network. Returns the weights before and after."""
    before = copy.deepcopy(network.state_dict())
    network.zero_grad()
    F.cross_entropy(network(inputs.flatten(1)), labels).backward()
    torch.optim.SGD(network.parameters(), lr=0.05).step()
    return before, copy.deepcopy(network.state_dict())


def saved_pair(images, labels, mean=0.0, std=1.0):
    Path("strangers_network.py").write_text(NETWORK)
    np.savez("site.npz", images=images, labels=labels)
    network = runpy.run_path("strangers_network.py")["Net"](images[0].size)
    before, after = step(network, (torch.tensor(images) / 255 - mean) / std, torch.tensor(labels).flatten().long())
    torch.save(before, "a.pt")
    torch.save({f"module.{name}": tensor for name, tensor in after.items()}, "b.pt")
    return "examine", "--before", "a.pt", "--after", "b.pt", OWN_MODEL, *ONE_ATTACK, "output_dir=out"


@pytest.fixture
def few_digits():
    source = NamedDataModule().corpus.train
    chosen = [int(torch.where(source.labels == digit)[0][0]) for digit in (1, 4, 9)]
    return source.inputs[chosen, 0].numpy(), source.labels[chosen].numpy()


def test_a_recording_of_our_own_run_gives_that_runs_figures(cli):
    attacks = (
        "callbacks.eavesdropper={}",
        "callbacks.membership={}",
        NO_SEARCH,
        "callbacks.gradient_inversion.iterations=2",
    )
    training = "client.steps=1", "client.batch_size=4", "federation.rounds=3", "federation.aggregator=fedavgm"
    defences = "callbacks.quantization.bits=12", "callbacks.dp_sgd.noise_multiplier=1e-4"
    assert cli("train", *SMALL, *training, *attacks, *defences, "record=rec", "output_dir=run")[0] == 0
    status, output = cli("examine", "rec", "--config", "run/config.yaml", "output_dir=out", "--fail-if", "epsilon>8")
    run, examined = summary("run"), summary("out")
    keys = "eavesdropper", "membership", "analytic_inversion", "gradient_inversion", "global", "quantization"
    figures = {name: value for name, value in run.items() if name.split("/")[0] in keys}
    assert {name.split("/")[0] for name in figures} == set(keys) and status == 1, output
    # A bound rests on an epsilon, and a recording states none.
    bounds = {name for name in figures if name.endswith("_bound")}
    figures = {name: value for name, value in figures.items() if name not in bounds}
    assert bounds and bounds.isdisjoint(examined)
    assert {name: examined[name] for name in figures} == pytest.approx(figures, abs=1e-5)
    verdicts = {a["name"]: a["verdict"] for a in run["attacks"]} | {"attribute_inference": "does not apply"}
    assert {a["name"]: a["verdict"] for a in examined["attacks"]} == verdicts
    assert examined["privacy"] == [] and not any(name.endswith("epsilon") for name in rows("out")[0])
    status, output = cli("train", *SMALL, "record=rec", "output_dir=again")
    assert status == 2 and "already holds a recording" in output


@pytest.mark.parametrize(("mean", "std"), [(0.0, 1.0), (0.5, 0.5), (0.1307, 0.3081)])
def test_a_plain_step_is_scored_in_the_users_own_normalization(mean, std, few_digits, cli):
    command = saved_pair(*few_digits, mean, std)
    status, output = cli(
        *command, "data.name=npz", "data.root=site.npz", NO_SEARCH, "--fail-if", "leaks:analytic_inversion"
    )
    found = summary("out")
    assert status == 1 and (found["analytic_inversion/images"], found["analytic_inversion/recovered"]) == (3, 1), output
    assert "cosine of 1.00" in found["findings"][1]["text"] and "learning rate of 0.05" in found["findings"][1]["text"]
    assert "inputs and class counts to a curious server" in Path("out/report.html").read_text(encoding="utf-8")


def noisy(update):
    return update + 0.2 * torch.randn_like(update)


@pytest.mark.parametrize(
    ("habits", "verdict", "remark"),
    [
        ({"seen": lambda x: x.flip(-1)}, "failed", "does not confirm the data"),
        ({"seen": lambda x: x.roll(1, 1), "sent": lambda update: update + 1e-4 * noisy(0 * update)}, "failed", "trust"),
        ({"sent": noisy}, "not broken by these attacks", "cosine of 0.0"),
        ({"optimizer": lambda own: torch.optim.Adam(own, 0.002)}, "failed", "step of Adam"),
        (
            {"seen": lambda x: (x - 0.3) / 0.2, "optimizer": lambda own: torch.optim.SGD(own, 0.001, 0.9, 0, 0.01)},
            "leaks",
            "examine.mean=[0.3] examine.std=[0.2]",
        ),
    ],
    ids=["augmented", "other images", "noised", "adam", "several steps with decay"],
)
def test_nothing_passes_against_data_that_the_update_does_not_confirm(habits, verdict, remark, few_digits, cli):
    command, (images, labels) = saved_pair(*few_digits), map(torch.tensor, few_digits)
    network = runpy.run_path("strangers_network.py")["Net"]()
    network.load_state_dict(before := torch.load("a.pt"))
    optimizer = habits.get("optimizer", lambda own: torch.optim.SGD(own, 0.05))(network.parameters())
    for batch in [[0, 1], [2], [1, 2]] if verdict == "leaks" else [[0, 1, 2]]:
        optimizer.zero_grad()
        F.cross_entropy(network(habits.get("seen", abs)(images[batch] / 255).flatten(1)), labels[batch]).backward()
        optimizer.step()
    sent = habits.get("sent", torch.clone)
    torch.save({name: before[name] + sent(own - before[name]) for name, own in network.state_dict().items()}, "b.pt")
    command += "data.name=npz", "data.root=site.npz", NO_SEARCH, "--fail-if", "leaks:analytic_inversion"
    status, output = cli(*command)
    assert summary("out")["attacks"][0]["verdict"] == verdict, output
    assert status == (verdict in ("failed", "leaks"))
    assert remark in summary("out")["findings"][1]["text"]
    if remark == "trust":
        cli(*command, "examine.trust_data=true", "output_dir=trusted")
        assert ["trust_data" in str(summary(run)["findings"]) for run in ("out", "trusted")] == [True, False]


@pytest.mark.parametrize("channels", [1, 3])
def test_the_first_layer_gives_the_scale_of_one_batch_among_many_images(channels):
    images, network = torch.rand(300, channels, 6, 6), nn.Sequential(nn.Flatten(), nn.Linear(36 * channels, 20))
    gain, offset = torch.rand(channels) + 1, torch.randn(channels)
    network(images[100:104] * gain.view(-1, 1, 1) + offset.view(-1, 1, 1)).tanh().square().sum().backward()
    weights = network.state_dict()
    update = {name: -0.1 * parameter.grad for name, parameter in network.named_parameters()}
    scale = scale_of(weights, update, ArraySamples.of(images, torch.zeros(300)))
    assert torch.allclose(torch.stack(scale[:2]).float(), torch.stack([gain, offset]), atol=1e-3)
    assert scale_of(weights, update, ArraySamples.of(images[102:], torch.zeros(198))) is None


@pytest.mark.parametrize(("clean", "attacked"), [(6, "1, 3, 6"), (2, "1, 2, 3, 6")])
def test_a_site_that_drops_its_noise_in_one_round_leaks(clean, attacked, few_digits, cli):
    saved_pair(*few_digits)
    before, after = torch.load("a.pt"), {n.removeprefix("module."): own for n, own in torch.load("b.pt").items()}
    for number in range(1, 7):
        sent = after if number == clean else {name: noisy(own) for name, own in after.items()}
        Recorder("rec").add(round=number, client="east", before=before, after=sent)
    options = "data.name=npz", "data.root=site.npz", "examine.mean=0.0", "examine.std=1.0", "output_dir=out"
    status, output = cli("examine", "rec", OWN_MODEL, *ONE_ATTACK, *options, "--fail-if", "analytic_inversion/leaks>0")
    assert (status, summary("out")["analytic_inversion/worst/recovered"]) == (1, 1), output
    assert f"take rounds {attacked};" in summary("out")["findings"][-2]["text"]


@pytest.mark.parametrize(
    ("most", "verdict"), [((), "leaks"), (("callbacks.analytic_inversion.max_clients=2",), "failed")]
)
def test_the_largest_of_many_sites_is_attacked_too_or_nothing_passes(most, verdict, cli):
    Path("sites.py").write_text(SITES)
    network, sites = runpy.run_path("sites.py")["Net"](), runpy.run_path("sites.py")["Sites"]().train_dataloader()
    for client, site in enumerate(sites):
        before, after = step(copy.deepcopy(network), *site.dataset.tensors)
        sent = after if client == 17 else {name: noisy(own) for name, own in after.items()}
        Recorder("rec").add(round=1, client=str(client), before=before, after=sent, steps=1, lr=0.05)
    own = "model.class_path=sites.py:Net", "data.class_path=sites.py:Sites", "examine.trust_data=true"
    attacks = *ONE_ATTACK, NO_SEARCH, "callbacks.attribute_inference=null"
    status, output = cli("examine", "rec", *own, *attacks, *most, "output_dir=out")
    assert status == 0, output
    assert summary("out")["attacks"][0]["verdict"] == verdict


@pytest.mark.parametrize("name", ["bomb.npz", "bomb.pt"])
def test_weights_that_unpack_to_far_more_than_their_size_are_refused_unread(name, few_digits, cli, monkeypatch):
    monkeypatch.setattr("fl_lightning.files.unpacking_limit", lambda path: 200 * path.stat().st_size)
    with Path(name).open("wb") as file:
        np.savez_compressed(file, np.zeros(10**6))
    status, output = cli(*saved_pair(*few_digits), "--after", name)
    assert status == 2
    assert "too much for its size" in " ".join(output.split())


def test_a_function_may_build_the_network_and_grey_files_fit_one_for_colour(few_digits, cli):
    np.savez("site.npz", images=few_digits[0], labels=few_digits[1])
    Path("factory.py").write_text(
        "from torch import nn\n\n\ndef build() -> nn.Module:\n"
        "    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(72, 10))\n"
    )
    network = runpy.run_path("factory.py")["build"]()
    torch.save(network.state_dict(), "a.pt")
    inputs = torch.tensor(few_digits[0])[:, None].expand(-1, 3, -1, -1) / 255
    F.cross_entropy(network(inputs), torch.tensor(few_digits[1])).backward()
    torch.optim.SGD(network.parameters(), lr=0.05).step()
    torch.save(network.state_dict(), "b.pt")
    own = "model.class_path=factory.py:build", "data.name=npz", "data.root=site.npz"
    command = "examine", "--before", "a.pt", "--after", "b.pt", *own, *ONE_ATTACK, NO_SEARCH
    assert cli(*command, "output_dir=out")[0] == 0
    assert "cosine of 1.00" in summary("out")["findings"][1]["text"]
    np.savez("more.npz", images=np.arange(50 * 64).reshape(50, 8, 8), labels=np.arange(50) % 2)
    for arguments in ((*command, "data.image_size=9"), ("train", *own, "data.root=more.npz")):
        status, output = cli(*arguments)
        assert status == 2 and "data.channels and data.image_size change that" in output, output


def test_ten_x_rays_come_back_from_one_step(real_data, cli):
    with np.load(real_data / "pneumoniamnist.npz") as file:
        command = saved_pair(file["train_images"][:10], file["train_labels"][:10])
    status, output = cli(*command, "model.init_args.pixels=784", "data.name=npz", "data.root=site.npz")
    assert status == 0 and summary("out")["analytic_inversion/recovered"] >= 0.8, output


def test_with_no_data_the_findings_are_shown_unscored_and_pass_no_gate(few_digits, cli):
    status, output = cli(*saved_pair(*few_digits), NO_SEARCH, "report.images=true", "--fail-if", "leaks")
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert status == 1 and "unscored" in page and "<figure>" in page and "No epsilon is stated" in page, output
    assert {attack["verdict"] for attack in summary("out")["attacks"]} <= {"failed", "does not apply"}


def test_by_default_the_page_holds_nothing_that_was_rebuilt(few_digits, cli):
    cli(*saved_pair(*few_digits), NO_SEARCH)
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "<figure>" not in page
    assert summary("out")["analytic_inversion/client_0/inferred_labels"] not in page
    assert "The pictures are in out/media" in page


def test_a_recording_that_lacks_an_update_passes_no_gate(cli):
    cli("train", *SMALL, "record=rec", "output_dir=run")
    command = "examine", "rec", *SMALL, *ONE_ATTACK, NO_SEARCH, "--fail-if", "global/accuracy<0"
    assert cli(*command, "output_dir=whole")[0] == 0
    Path("rec/round_00001/client_3.safetensors").unlink()
    status, output = cli(*command, "output_dir=out")
    assert status == 1
    assert "global/accuracy<0: the recording is not whole" in output


def test_a_model_that_no_attack_can_read_fails_the_gate_and_the_terminal_says_why(cli):
    Path("segmenter.py").write_text(SEGMENTER)
    own = "model.class_path=segmenter.py:Segmenter", "data.class_path=segmenter.py:Scans", "federation.clients=1"
    cli("train", *own, "federation.rounds=1", "wandb.mode=disabled", "record=rec", "output_dir=run")
    command = "examine", "rec", *own, "callbacks.eavesdropper=null", "callbacks.gradient_inversion=null"
    status, output = cli(*command, "output_dir=plain")
    assert status == 0
    assert "no verdict on 'rec' from analytic_inversion: the model has no trained linear layer" in output
    status, output = cli(*command, "output_dir=gated", "--fail-if", "leaks")
    assert status == 1
    assert "analytic_inversion does not apply" in output


def test_an_applied_defence_shows_what_it_would_stop_and_states_no_epsilon(few_digits, cli):
    noise = "callbacks.staircase={}", "callbacks.dp_sgd.target_epsilon=1"
    status, output = cli(*saved_pair(*few_digits), "data.name=npz", "data.root=site.npz", NO_SEARCH, *noise)
    found = summary("out")
    assert status == 0 and found["analytic_inversion/recovered"] == 0, output
    assert found["privacy"] == [] and not [name for name in found if "epsilon" in name]
    assert "act during training: dp_sgd" in found["findings"][2]["text"]


def test_clients_are_found_in_the_data_by_their_updates_or_else_nothing_passes(cli):
    data = digits(clients=2, samples_per_client=2)
    for node, client in (("9137", 1), ("24", 0), ("other", 1)):
        before, after = step(classifier().network, *data.clients[client].whole())
        Recorder("rec").add(round=7, client=node, before=before, after=after, steps=1, lr=0.05)
    options = "model.name=mlp", "data.samples_per_client=2", "federation.clients=2", *ONE_ATTACK, NO_SEARCH
    assert cli("examine", "rec", *options, "output_dir=pooled")[0] == 0
    assert "not broken by these attacks" not in {attack["verdict"] for attack in summary("pooled")["attacks"]}
    Path("rec/round_00007/client_other.safetensors").unlink()
    assert cli("examine", "rec", *options, "callbacks.analytic_inversion.client=1", "output_dir=out")[0] == 0
    assert (summary("out")["analytic_inversion/recovered"], summary("out")["recorded_round"]) == (1, 7)


def test_names_are_matched_through_wrappers_and_lists():
    module = classifier("cnn", norm="batch")
    state, own = module.network.state_dict(), list(module.state_dict())
    for prefix in ("", "module.", "_orig_mod.module.", "model.net.", "network."):
        assert list(own_names(module, {prefix + n: t.half() for n, t in state.items()}, "f").values()) == own
    assert list(own_names(module, {str(i): t for i, t in enumerate(state.values())}, "f").values()) == own
    listed = {str(position): tensor for position, tensor in enumerate(module.parameters())}
    assert list(own_names(module, listed, "f").values()) == [name for name, _ in module.named_parameters()]
    tied = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    tied[1].weight = tied[0].weight
    assert own_names(tied, {"1.weight": torch.zeros(5, 3)}, "f") == {"1.weight": "0.weight"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"3.weight": torch.zeros(64, 7)},
            r"'3.weight' is \(64, 7\), and the model's 'network.3.weight' is \(64, 128\)",
        ),
        ({"head.bias": torch.zeros(2)}, r"the model has no 'head.bias' \(2,\)"),
        ({"5.bias": None}, r"it lacks the model's 'network.5.bias' \(10,\)"),
    ],
)
def test_weights_that_do_not_fit_get_the_first_name_and_shape(change, cause):
    state = {
        name: tensor for name, tensor in (classifier().network.state_dict() | change).items() if tensor is not None
    }
    with pytest.raises(UserError, match=cause):
        own_names(classifier(), state, "a.pt")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--after", "a.pt"], "there is no update"),
        (["--after", "missing.pt"], "cannot read missing.pt"),
        (["model.init_args.pixels=9"], "'0.weight' is (256, 64)"),
        (["--fail-if", "leaks:imprint"], "cannot read --fail-if"),
        (["examine.client=nobody"], "unknown recorded client"),
        (["recording"], "give one recording, or both"),
    ],
)
def test_a_mistake_gets_status_2_and_leaves_nothing(arguments, cause, few_digits, cli):
    status, output = cli(*saved_pair(*few_digits), *arguments)
    assert status == 2 and cause in output and not Path("out").exists(), output


@pytest.mark.usefixtures("no_warnings")
def test_opacus_spends_the_runs_epsilon_on_the_numbers_it_is_given(cli):
    options = (
        "data.samples_per_client=50",
        "callbacks.dp_sgd.noise_multiplier=2",
    )
    assert cli("train", *SMALL, *options, "client.batch_size=16", "output_dir=run")[0] == 0
    assert cli("opacus", "--config", "run/config.yaml", "-o", "sites.json")[0] == 0
    numbers = json.loads(Path("sites.json").read_text())["0"]
    site = runpy.run_path(str(ROOT / "examples/opacus_site.py"))["Site"](numbers, classifier().network, lr=0.1)
    examples = digits(samples_per_client=50).clients[0].whole()
    for _ in range(2):
        site.train_round(*examples)
    assert site.epsilon == pytest.approx(summary("run")["dp_sgd/epsilon"], rel=0.01)
    assert numbers["epsilon"] == pytest.approx(summary("run")["dp_sgd/epsilon"])
    with pytest.raises(RuntimeError, match="budget is spent"):
        site.train_round(*examples)
