"""Users' modules in the stacked engine: each is trained as the sequential engine trains it, or is passed on to it."""

import itertools
import logging
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import user_networks as networks
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC
from user_networks import Net

from fl_lightning import FederatedData, Reporter
from fl_lightning.callbacks import ClientDP
from fl_lightning.engine.accelerate.tracing import rules
from fl_lightning.engine.accelerate.training import scheduling, trainer
from fl_lightning.errors import DivergedError, UserError
from fl_lightning.models import Classifier
from fl_lightning.toolkit.data import ArraySamples
from helpers import Spy, fit, weights

SIZES = (11, 8, 8, 3)


def loaders(kind, wrap=lambda dataset: dataset):
    dataset, ends = wrap(TensorDataset(*kind.examples(sum(SIZES)))), list(itertools.accumulate(SIZES, initial=0))
    return [DataLoader(Subset(dataset, range(*span)), batch_size=4) for span in itertools.pairwise(ends)]


def run(kind, engine, data=None, callbacks=tuple, **options):
    spy, options = Spy(), {"epochs": 2, "batch_size": 4, "precision": "64-true"} | options
    module, outcome = fit(spy, *callbacks(), module=kind(), data=data or loaders(kind), engine=engine, **options)
    trained = torch.stack([record["trained"] for notes in spy.rounds for record in notes.records.values()])
    logged = {name: value for name, value in outcome.metrics.items() if name.startswith("train/")}
    return outcome.engine, torch.cat([trained.flatten(), weights(module)]), logged


def assert_stacks_alike(kind, caplog, **options):
    (_, expected, expected_logs), (_, found, logs) = (
        run(kind, engine, **options) for engine in ("sequential", "stacked")
    )
    assert "one at a time" not in caplog.text
    assert (found - expected).abs().max() < 1e-8
    assert logs == pytest.approx(expected_logs, abs=1e-6)
    return logs


@pytest.mark.parametrize(
    "kind",
    [
        *networks.APART,
        *(networks.WithBatchNorm, networks.Dropouts, networks.TransformerWithDropout, networks.CentresTheBatch),
    ],
)
def test_a_users_module_is_stacked_and_trained_alike(kind, caplog):
    assert_stacks_alike(kind, caplog)


@pytest.mark.parametrize("kind", [networks.LeNet, networks.Residual])
def test_a_plain_network_is_stacked_on_pixels(kind, caplog):
    pixels = torch.randint(256, (sum(SIZES), *kind.shape), dtype=torch.uint8)
    pooled = ArraySamples.of(pixels, kind.examples(len(pixels))[1])
    data = FederatedData(clients=[pooled.subset(rows) for rows in torch.arange(len(pixels)).split(SIZES)])
    assert "train/loss" in assert_stacks_alike(lambda: Classifier(kind(), momentum=0.9), caplog, data=data)


def two_groups(module):
    return [{"params": module.hidden.parameters(), "lr": 0.02, "weight_decay": 0.1}, {"params": [module.head.weight]}]


def with_schedule(optimizer, make, interval):
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make(optimizer), "interval": interval}}


OPTIMIZERS = {
    "groups": lambda module: optim.AdamW(two_groups(module), amsgrad=True),
    "nesterov": lambda module: optim.SGD(two_groups(module), lr=0.1, momentum=0.9, nesterov=True),
    "rmsprop": lambda module: optim.RMSprop(module.parameters(), momentum=0.5, centered=True),
    "adagrad": lambda module: optim.Adagrad(module.parameters(), initial_accumulator_value=0.3),
    "nadam": lambda module: optim.NAdam(module.parameters()),
    "by epoch": lambda module: with_schedule(
        optim.SGD(module.parameters(), lr=0.5), lambda own: lr_scheduler.StepLR(own, 1, 0.5), "epoch"
    ),
    "one cycle": lambda module: with_schedule(
        optim.Adam(module.parameters()),
        lambda own: lr_scheduler.OneCycleLR(own, 0.1, total_steps=module.trainer.estimated_stepping_batches),
        "step",
    ),
}


@pytest.mark.parametrize(("name", "schedule"), [*((name, "round") for name in OPTIMIZERS), ("one cycle", "run")])
def test_its_own_optimizer_and_schedule_are_followed(name, schedule, caplog):
    class Own(Net):
        def configure_optimizers(self):
            return OPTIMIZERS[name](self)

    assert_stacks_alike(Own, caplog, schedule=schedule)


@pytest.mark.filterwarnings("ignore:No .* samples in targets")
def test_all_that_it_logs_is_reported_alike(caplog):
    class Logs(Net):
        def build(self):
            super().build()
            self.accuracy, self.auc = MulticlassAccuracy(networks.CLASSES), MulticlassAUROC(networks.CLASSES)

        def training_step(self, batch, batch_idx):
            logits, labels = self(batch[0]), batch[1]
            loss = F.cross_entropy(logits, labels)
            self.auc.update(logits, labels)
            self.log("batch_accuracy", self.accuracy(logits.argmax(1), labels))
            self.log_dict({"loss": loss.item(), "accuracy": self.accuracy})
            self.log("auc", self.auc, on_step=False, on_epoch=True)
            self.log("right", (torch.max(logits.data, 1)[1] == labels).sum(), reduce_fx="sum", on_epoch=True)
            self.log("size", len(labels), batch_size=1, on_step=False, on_epoch=True)
            return loss

    assert len(assert_stacks_alike(Logs, caplog)) == 8


class Augmented(Dataset):
    def __init__(self, plain):
        self.plain = plain

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        inputs, label = self.plain[index]
        return {"x": inputs + torch.rand(()) + random.random(), "label": label, "file": f"{index}.png"}


class Keyed(Net):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch["x"]), batch["label"])


def test_a_data_set_with_code_of_its_own_gives_the_same_batches(caplog):
    assert_stacks_alike(Keyed, caplog, data=loaders(Keyed, Augmented))


CALLS, SETTINGS, GENERATOR = [], {"weight": 1.0}, np.random.default_rng(0)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def counted(module, loss):
    module.steps += 1
    return loss * module.steps


def through_a_view(module, loss):
    values = torch.stack([loss, loss])
    values[0].mul_(2)
    return values.sum()


def hooked(module, loss):
    loss.register_hook(lambda gradient: gradient * 2)
    return loss


def behind_a_bare_except(module, loss):
    try:
        late = int(module.global_step) > 0
    except:  # noqa: E722
        late = False
    return loss * (1 + late)


HABITS = {
    "reads trainer.global_step": lambda module, loss, index: behind_a_bare_except(module, loss),
    "assigns to steps": lambda module, loss, index: counted(module, loss),
    "changes seen": lambda module, loss, index: module.seen.append(1) or loss * len(module.seen),
    "changes CALLS": lambda module, loss, index: CALLS.append(1) or loss * len(CALLS),
    "reads batch_idx": lambda module, loss, index: loss * 2 if index == 2 else loss,
    "reads trainer.current_epoch": lambda module, loss, index: loss * (1 + module.current_epoch),
    "reads a tensor's values": lambda module, loss, index: loss * 2 if loss < 1.2 else loss,
    "computes in Python": lambda module, loss, index: loss / loss.item(),
    "selects by a mask": lambda module, loss, index: loss + module.head.bias[module.head.bias > 0].sum(),
    "draws random numbers": lambda module, loss, index: loss * (1 + (torch.rand(()) > 0.9)),
    "random numbers other": lambda module, loss, index: loss * (1 + (np.random.rand() > 0.9)),
    "calls Random.random": lambda module, loss, index: loss * (1 + (random.random() > 0.9)),
    "draws from GENERATOR": lambda module, loss, index: loss * (1 + (GENERATOR.random() > 2)),
    "draws from ticks": lambda module, loss, index: loss * (1 + (next(module.ticks) > 5)),
    "calls time": lambda module, loss, index: loss * (time.time() > 0),
    "calls print": lambda module, loss, index: print(end="") or loss,
    "backward pass of its own": lambda module, loss, index: Reversed.apply(loss),
    "uses register_hook": lambda module, loss, index: hooked(module, loss),
    "buffer in place": lambda module, loss, index: loss * module.scale.mul_(0.9),
    "through a view": lambda module, loss, index: through_a_view(module, loss),
    "changes head.training": lambda module, loss, index: module.head.eval() and loss,
    "neither the module's": lambda module, loss, index: loss * torch.from_numpy(np.ones(())),
}


@pytest.mark.parametrize("cause", HABITS)
def test_a_step_that_one_recording_cannot_stand_for_falls_back_untouched_and_says_why(cause, caplog):
    habit = HABITS[cause]

    class Stateful(Net):
        def build(self):
            super().build()
            CALLS.clear()
            self.steps, self.seen, self.ticks = 0, [], itertools.count()
            self.register_buffer("scale", torch.ones(()))

        def training_step(self, batch, batch_idx):
            return habit(self, super().training_step(batch, batch_idx) / 10, batch_idx)

    with caplog.at_level(logging.INFO, "fl_lightning"):
        (engine, found, _), (_, expected, _) = (
            run(Stateful, own, rounds=1, epochs=1) for own in ("auto", "sequential")
        )
    assert engine == "sequential"
    assert cause in caplog.text
    assert torch.equal(found, expected)


def plateau(module):
    optimizer = optim.SGD(module.parameters(), lr=0.1)
    return {"optimizer": optimizer, "lr_scheduler": lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "loss"}


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ({"on_train_epoch_end": lambda self: None}, "its own on_train_epoch_end"),
        ({"optimizer_step": lambda self, *_: None}, "its own optimizer_step"),
        ({"on_after_batch_transfer": lambda self, batch, _: batch}, "transfer of a batch"),
        ({"configure_optimizers": lambda self: optim.Adafactor(self.parameters())}, "Adafactor"),
        ({"configure_optimizers": plateau}, "watches a metric"),
        ({"build": lambda self: Net.build(self) or self.head.bias.register_hook(abs)}, "hooks in the backward pass"),
    ],
)
def test_hooks_and_other_optimizers_are_not_stacked(methods, cause):
    with pytest.raises(UserError, match=cause):
        run(type("Own", (Net,), methods), "stacked")


@pytest.mark.parametrize("where", ["attribute", "global", "frozen weight"])
def test_a_change_between_rounds_is_followed(where, caplog):
    made = []

    class Weighted(Net):
        def build(self):
            super().build()
            self.weight = SETTINGS["weight"] = 1.0
            self.gain = nn.Parameter(torch.ones(()), requires_grad=False)
            made.append(self)

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * self.weight * SETTINGS["weight"] * float(self.gain)

    class Halves(Reporter):
        def on_round(self, report):
            if where == "attribute":
                made[-1].weight /= 2
            elif where == "global":
                SETTINGS["weight"] /= 2
            else:
                made[-1].gain /= 2

    assert_stacks_alike(Weighted, caplog, reporters=[Halves()])


def test_a_relu_that_rounding_switches_does_not_cost_the_stack(monkeypatch):
    class OnTheEdge(Net):
        def build(self):
            super().build()
            self.edge = nn.Parameter(torch.ones(1, 1))

        def forward(self, x):
            kink = F.relu(F.linear(torch.ones(1, 1, dtype=x.dtype), self.edge) - 1)
            return super().forward(x) * (self.edge + kink / 20)

    monkeypatch.setitem(
        rules.RULES, F.linear, lambda input, weight, bias=None: rules.linear(input, weight, bias) + 1e-12
    )
    assert run(OnTheEdge, "auto")[0] == "stacked"


def test_a_rule_that_is_a_little_wrong_fails_the_second_try_too(monkeypatch):
    monkeypatch.setitem(
        rules.RULES, F.linear, lambda input, weight, bias=None: rules.linear(input, weight, bias) * 1.02
    )
    with pytest.raises(UserError, match="another gradient"):
        run(Net, "stacked")


@pytest.mark.parametrize(
    ("cohort", "activations", "sizes"),
    [(5, 2**18, [1, 2, 2]), (2, 2**18, [1, 1]), (16, 2**18, [4] * 4), (5, 2**20, [1] * 5)],
)
def test_large_batches_share_a_stack_where_their_activations_are_few(cohort, activations, sizes):
    stacks = scheduling.StackSizes(clients=1, most_clients=10, threads=1, at_once=1)
    stacks.limit_activations(activations)
    assert list(map(len, stacks.groups(range(cohort), [SimpleNamespace(records=100)] * cohort))) == sizes


def test_a_wrong_rule_does_not_pass_the_first_step(monkeypatch):
    def first_clients(input, weight, bias=None):
        return rules.linear(input, weight[:1].expand_as(weight), bias)

    monkeypatch.setitem(rules.RULES, F.linear, first_clients)
    with pytest.raises(UserError, match="another gradient"):
        run(Net, "stacked")


@pytest.mark.parametrize("kind", [networks.LeNet, networks.Residual])
def test_a_client_that_diverges_is_noticed_and_reaches_no_other(kind):
    def updates(*callbacks, value):
        data, spy = loaders(kind), Spy()
        data[1].dataset.dataset.tensors[0][SIZES[0] : SIZES[0] + SIZES[1]] = value
        fit(spy, *callbacks, module=kind(), data=data, engine="stacked", rounds=1, batch_size=4)
        return torch.stack([spy.rounds[0].records[client]["trained"] for client in (0, 2, 3)])

    with pytest.raises(DivergedError, match="client 1"):
        updates(value=torch.nan)
    assert torch.equal(*(updates(ClientDP(noise_multiplier=1), value=value) for value in (0.0, torch.nan)))


def test_a_bad_label_raises_torchs_own_error():
    data = loaders(Net)
    data[0].dataset.dataset.tensors[1][-1] = 99
    with pytest.raises(IndexError, match="99 is out of bounds"):
        run(Net, "auto", data=data)


def test_threads_give_the_same_weights():
    def trained(threads):
        torch.set_num_threads(threads)
        return run(
            networks.Dropouts,
            "stacked",
            batch_size=60,
            data=[TensorDataset(*networks.Dropouts.examples(n)) for n in (60, 70, 80)],
        )[1]

    assert torch.equal(trained(1), trained(2))
    assert torch.get_default_dtype() == torch.float32


def test_a_step_with_many_activations_is_stacked_for_fewer_clients(caplog, monkeypatch):
    sizes, stack = [], trainer.Stack
    monkeypatch.setattr(scheduling, "MOST_ACTIVATIONS", 150)
    monkeypatch.setattr(trainer, "Stack", lambda works, *rest: sizes.append(len(works)) or stack(works, *rest))
    assert_stacks_alike(Net, caplog)
    assert max(sizes) == 2
