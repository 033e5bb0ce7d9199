"""DP-SGD by layers on users' modules: the update of a loop over records, and the clip's bound at any weights."""

import pytest
import torch
import torch.nn.functional as F
import user_networks as networks
from strangers import LR, by_loop, by_product, error_against_loop, parameters
from torch import nn
from torch.utils.data import TensorDataset
from user_networks import CLASSES, Net

from fl_lightning import FederatedData, Federation
from fl_lightning.callbacks import DPSGD
from fl_lightning.engine.accelerate import layer_clipping
from fl_lightning.engine.accelerate.tracing import frozen_head, recordings as recordings_module
from fl_lightning.engine.data.samples import ArraySamples
from fl_lightning.engine.gradients import clipping, layer_terms, route_check
from fl_lightning.engine.gradients.sample_gradients import SampleGradients
from fl_lightning.engine.site import sequential
from helpers import fit

CLIP = 0.3


class Wide(Net):
    """Wide enough for the compiled kernel, and for norms from inner products over several positions."""

    shape = (3, 12, 12)

    def build(self):
        self.stem, self.body = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, (3, 2), (2, 1), dilation=(1, 2))
        self.each, self.last, self.head = nn.Linear(16, 16), nn.Conv2d(16, 20, 4, 4), nn.Linear(20, CLASSES)

    def forward(self, x):
        x = self.each(self.body(self.stem(x).relu()).movedim(1, -1)).movedim(-1, 1)
        return self.head(self.last(x).mean((2, 3)))


class UNet(Net):
    """Each layer's gradient is taken apart: convolutions in 3-D, transposed ones, and instance normalization."""

    shape = (2, 6, 4, 4)

    def build(self):
        self.down, self.norm = nn.Conv3d(2, 3, 3, (2, 2, 1), 1), nn.InstanceNorm3d(3, affine=True)
        self.up = nn.ConvTranspose3d(3, 2, 3, (2, 2, 1), 1, output_padding=(1, 1, 0))
        self.flat, self.line = nn.ConvTranspose2d(4, 3, 2, 2, bias=False), nn.ConvTranspose1d(3, CLASSES, 3, dilation=2)

    def forward(self, x):
        x = torch.cat([x, self.up(self.norm(self.down(x)).tanh())], 1)
        return self.line(self.flat(x.mean(2)).tanh().flatten(2)).square().mean(2)


class WideUNet(Net):
    """Wide enough for the compiled kernels, with pooling, a skip, and padding by name."""

    shape = (1, 4, 6, 4)

    def build(self):
        self.first, self.norm = nn.Conv3d(1, 16, 3, padding="same"), nn.InstanceNorm3d(16, affine=True)
        self.down, self.up = nn.Conv3d(16, 16, (1, 3, 1), padding="same", dilation=2), nn.ConvTranspose3d(16, 8, 2, 2)
        self.line, self.head = nn.Conv1d(40, 16, 3, stride=2), nn.Conv1d(16, CLASSES, 47)

    def forward(self, x):
        fine = self.norm(self.first(x)).tanh()
        coarse = self.down(F.max_pool3d(fine, 2)).tanh()
        x = torch.cat([fine, self.up(coarse), F.interpolate(coarse, scale_factor=2)], 1)
        return self.head(self.line(x.flatten(2)).tanh()).flatten(1)


class Tied(Net):
    """One matrix embeds twice, and makes logits twice. An adapter is written as products, and Conv1D as GPT-2's is."""

    shape = "tokens"

    def build(self):
        self.words = nn.Embedding(300, 64, padding_idx=0)
        self.words.weight.data /= 8
        self.down, self.up, self.square, self.shift = (
            nn.Parameter(torch.randn(shape) / 8) for shape in ((16, 64), (16, 64), (64, 64), (64,))
        )

    def forward(self, tokens):
        x = self.words(tokens) + self.words(tokens[:, :1] + 1)
        x = x + x @ self.down.T @ self.up
        x = torch.addmm(self.shift, x.flatten(0, 1), self.square).view(x.shape).tanh()
        return (x @ self.words.weight.T).mean(1) + F.linear(x[:, 0].square(), self.words.weight)


class GPT2(Net):
    """Hugging Face's, with tied embeddings, its default attention, and padding in every other record."""

    shape = "tokens"

    def build(self):
        transformers = pytest.importorskip("transformers")
        rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 40, "n_positions": 8}
        self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates))

    def training_step(self, batch, batch_idx):
        tokens, labels = batch
        return self.model(tokens, attention_mask=tokens > 0, labels=labels).loss

    @classmethod
    def examples(cls, count):
        tokens = super().examples(count)[0]
        return tokens, tokens.masked_fill(tokens == 0, -100)


class GPT2WithLoRA(GPT2):
    def build(self):
        super().build()
        peft = pytest.importorskip("peft")
        adapters = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
        self.model = peft.get_peft_model(self.model, adapters)


@pytest.fixture
def left_out(monkeypatch):
    """For each step of training by layers, the records that took another route."""
    steps, add = [], SampleGradients.add_by_layers

    def noted(self, *arguments, **options):
        positions = add(self, *arguments, **options)
        steps.extend([] if options else [positions])
        return positions

    monkeypatch.setattr(SampleGradients, "add_by_layers", noted)
    return steps


def records_of(kind, count=6):
    return list(zip(*kind.examples(count), strict=True))


def clipped_sum(make, records, **options):
    module = make()
    start = parameters(module)
    return (start - by_product(module, records, "federation", steps=1, clip=CLIP, **options)) * len(records) / LR


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    ("kind", "way"),
    [*((kind, "federation") for kind in (*networks.APART, Wide) if kind is not networks.Frozen), (Wide, "poisson")],
)
def test_the_update_is_that_of_a_loop_over_records(kind, way, left_out):
    assert error_against_loop(kind, records_of(kind), way) < 1e-4
    assert left_out == [[], []]


@pytest.mark.parametrize("most_patches", [0, 10_000])
def test_a_u_nets_layers_are_taken_apart_by_patches_or_by_torchs_backward_pass(most_patches, left_out, monkeypatch):
    taken_apart, term = set(), layer_terms.convolution_term
    monkeypatch.setattr(layer_terms, "MOST_PATCHES", most_patches)
    monkeypatch.setattr(layer_terms, "convolution_term", lambda *own: taken_apart.add(id(own[0])) or term(*own))
    assert error_against_loop(UNet, records_of(UNet), "federation") < 1e-4
    assert left_out == [[], []]
    assert len(taken_apart) == 4


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(("kind", "copied"), [(WideUNet, 2), (Tied, 0), (GPT2, 6), (GPT2WithLoRA, 0)])
def test_only_the_weights_of_normalization_are_copied_for_each_record(kind, copied, left_out, monkeypatch):
    clippers, add = set(), layer_clipping.LayerClipper.add
    monkeypatch.setattr(layer_clipping.LayerClipper, "add", lambda *own, **k: clippers.add(own[0]) or add(*own, **k))
    assert error_against_loop(kind, records_of(kind), "federation") < 1e-4
    assert left_out == [[], []]
    assert {len(clipper.copied) for clipper in clippers} == {copied}
    assert len(clippers) <= 2, "the step is recorded anew each time"


def test_records_that_go_through_one_at_a_time_give_the_same_sum(left_out, monkeypatch):
    monkeypatch.setattr(layer_clipping.LayerClipper, "passes_for", lambda _, records: records)
    assert error_against_loop(WideUNet, records_of(WideUNet), "federation") < 1e-4
    assert left_out == [[], []]


def test_each_patient_is_clipped_by_layers_whatever_their_number_of_records(left_out):
    data, module = TensorDataset(*WideUNet.examples(9)), WideUNet()
    data.patients = [0, 1, 1, 2, 2, 3, 3, 3, 3]
    patients = list(zip(*(tensor.split([1, 2, 2, 4]) for tensor in data.tensors), strict=True))
    start, wanted = parameters(module), by_loop(WideUNet(), patients, collate=lambda one: one[0])
    assert (by_product(module, data, "federation", unit="patient") - wanted).norm() < 1e-4 * (wanted - start).norm()
    assert left_out == [[], []]


@pytest.mark.parametrize("seed", range(5))
def test_a_tied_matrixs_norms_are_those_of_its_gradients(seed):
    torch.manual_seed(seed)
    lefts = [torch.randint(7, (3, 4)), torch.randn(3, 2, 7), torch.randint(7, (3, 1)), torch.randn(3, 5, 7)]
    uses = [(left, torch.randn(3, left.shape[1], 6)) for left in lefts[seed % 3 :]]
    gradients = sum((F.one_hot(left, 7).float() if left.ndim == 2 else left).mT @ right for left, right in uses)
    term, factors = layer_terms.tied_term(torch.zeros(7, 6), *(own for use in uses for own in use)), torch.rand(3)
    torch.testing.assert_close(term.squared_norms.float(), gradients.square().sum((1, 2)))
    torch.testing.assert_close(term.weighted_sum(factors), (factors[:, None, None] * gradients).sum(0))


class FrozenHead(Net):
    """An adapter under a frozen output layer, whose words fill several blocks. It logs an accuracy too."""

    shape, words = (4, 6), 50

    def build(self):
        self.adapter, self.out = nn.Linear(6, 8), nn.Linear(8, self.words).requires_grad_(False)
        self.out.weight.data *= 40

    def training_step(self, batch, batch_idx):
        logits, labels = self.out(self.adapter(batch[0])), batch[1]
        self.log("accuracy", (logits.argmax(2) == labels).float().mean())
        return self.loss(logits, labels)

    @classmethod
    def examples(cls, count):
        labels = torch.arange(4 * count).view(count, 4) * 7 % 30 + 20
        return super().examples(count)[0], labels.masked_fill(labels % 5 == 0, -100)


HEAD_LOSSES = {
    "flat": (True, lambda logits, y: F.cross_entropy(logits.view(-1, 50), y.view(-1))),
    "shifted": (True, lambda logits, y: F.cross_entropy(logits[:, :-1].flatten(0, 1), y[:, 1:].flatten())),
    "transposed": (True, lambda logits, y: F.cross_entropy(logits.transpose(1, 2), y, reduction="none").mean()),
    "summed": (True, lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="sum")),
    "some words": (False, lambda logits, y: F.cross_entropy(logits[..., 1:].flatten(0, 1), y.flatten() % 29 + 20)),
    "scrambled": (False, lambda logits, y: F.cross_entropy(logits.view(-1, 50, 4), y % 29 + 20)),
    "smoothed": (False, lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten(), label_smoothing=0.1)),
}


@pytest.mark.parametrize("name", HEAD_LOSSES)
def test_a_frozen_output_layer_and_its_loss_go_a_block_of_words_at_a_time(name, left_out, monkeypatch):
    (is_joined, loss), joined, apply = HEAD_LOSSES[name], [], frozen_head._HeadAndLoss.apply
    monkeypatch.setattr(frozen_head, "FEWEST_WORDS", 32)
    monkeypatch.setattr(frozen_head, "WORDS_AT_ONCE", 16)
    monkeypatch.setattr(frozen_head._HeadAndLoss, "apply", lambda *own: joined.append(1) or apply(*own))

    make = type("Own", (FrozenHead,), {"loss": staticmethod(loss)})
    assert error_against_loop(make, records_of(FrozenHead), "federation") < 1e-4
    assert left_out == [[], []]
    assert bool(joined) is is_joined


@pytest.mark.parametrize("scale", [1, 1e4])
def test_the_loss_by_blocks_of_words_is_torchs(scale, monkeypatch):
    monkeypatch.setattr(frozen_head, "WORDS_AT_ONCE", 16)
    x, weight, bias = (
        torch.randn(30, 8).double().requires_grad_(),
        torch.randn(50, 8).double(),
        torch.randn(50).double(),
    )
    bias[:20], words = -torch.inf, torch.arange(20, 50)
    found = frozen_head._HeadAndLoss.apply(x * scale, weight, bias, words)
    expected = F.cross_entropy(F.linear(x * scale, weight, bias), words, reduction="none")
    torch.testing.assert_close(*((own, torch.autograd.grad(own.square().sum(), x)) for own in (found, expected)))


@pytest.mark.parametrize("kind", [networks.LeNet, networks.Residual])
def test_stored_pixels_give_the_update_of_scaled_ones(kind, left_out):
    pixels, labels = torch.randint(256, (6, *kind.shape), dtype=torch.uint8), torch.arange(6) % CLASSES
    module, wanted = kind(), by_loop(kind(), list(zip(pixels / 127.5 - 1, labels, strict=True)))
    start, data = parameters(module), FederatedData(clients=[ArraySamples.of(pixels, labels)])
    Federation(rounds=1, steps=2, batch_size=6, callbacks=[DPSGD(noise_multiplier=0, clip=CLIP)]).fit(module, data)
    assert (parameters(module) - wanted).norm() < 1e-4 * (wanted - start).norm()
    assert left_out == [[], []]


def test_frozen_layers_take_no_part(left_out):
    def partly_frozen():
        module = networks.Transformer()
        for frozen in (module.words, module.layer.linear1.weight, module.layer.norm1, module.head.bias):
            frozen.requires_grad_(False)
        return module

    assert error_against_loop(partly_frozen, records_of(networks.Transformer), "federation") < 1e-4
    assert left_out == [[], []]


def test_a_step_is_recorded_anew_as_its_schedule_moves(left_out):
    class Scheduled(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (self.global_step == 0)

    once, twice = (by_product(Scheduled(), records_of(Net), "federation", steps=steps) for steps in (1, 2))
    assert torch.equal(once, twice)
    assert left_out == [[], [], []]


def test_a_step_that_reads_only_its_batch_is_recorded_once(monkeypatch):
    recordings, trace = [], recordings_module.trace
    monkeypatch.setattr(recordings_module, "trace", lambda *a, **k: recordings.append(1) or trace(*a, **k))
    counts = []
    for steps in (1, 4):
        by_product(Net(), records_of(Net), "federation", steps=steps)
        counts.append(len(recordings))
    assert counts[1] == 2 * counts[0]


def test_a_kept_recording_follows_what_an_epoch_hook_sets(left_out):
    class Scheduled(Net):
        def on_train_epoch_start(self):
            self.weight = float(self.current_epoch == 0)

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * self.weight

    once, twice = (by_product(Scheduled(), records_of(Net), "federation", steps=steps) for steps in (1, 2))
    assert torch.equal(once, twice)
    assert left_out == [[], [], []]


def test_a_layer_that_mixes_a_batch_sees_each_record_alone(left_out):
    records = records_of(Net)
    sums = [
        clipped_sum(networks.CentresTheBatch, chosen, check_gradients=False)
        for chosen in (records, [(torch.full((6,), 1e3), torch.tensor(0)), *records])
    ]
    assert 0 < (sums[0] - sums[1]).norm() <= CLIP * 1.001
    assert left_out == [[], []]


@pytest.mark.parametrize("kind", [networks.LeNet, networks.Residual, Wide, WideUNet])
@pytest.mark.parametrize("value", [1e15, 1e38, torch.nan])
def test_a_record_that_overflows_moves_the_sum_by_the_clip_at_most(kind, value, left_out):
    records = records_of(kind)
    with_outlier = [*records[:3], (records[0][0] * value, records[0][1]), *records[3:]]
    assert (clipped_sum(kind, with_outlier) - clipped_sum(kind, records)).norm() <= CLIP * 1.001
    assert left_out in ([[], []], [[3], []])


class Cancels(Net):
    """A server's weights: two positions have nearly one huge input, and opposite gradients at the output."""

    shape = (2, 16)

    def build(self):
        self.offset = nn.Parameter(torch.full((16,), 3e6), requires_grad=False)
        self.each = nn.Linear(16, CLASSES * 4, bias=False)
        self.each.weight.data /= 1e7

    def forward(self, x):
        out = self.each(x + self.offset)
        return (out[:, 0] - out[:, 1])[:, :CLASSES]


def test_a_norm_that_cancels_is_not_trusted(left_out, monkeypatch):
    # The self-check passes as it would if these weights came in a later round.
    monkeypatch.setattr(route_check.RouteCheck, "_recording_agrees", lambda *_: True)
    record = records_of(Cancels)[0]
    assert clipped_sum(Cancels, [record] * 2, check_gradients=False).norm() <= 2 * CLIP * 1.001
    assert left_out == [[0, 1]]


def test_a_wrong_norm_does_not_pass_the_self_check(left_out, monkeypatch):
    right = layer_terms.linear_term
    monkeypatch.setattr(
        layer_terms, "linear_term", lambda *own: (term := right(*own))._replace(squared_norms=term.squared_norms / 2)
    )
    assert error_against_loop(Net, records_of(Net), "federation") < 1e-4
    assert left_out == []


def test_the_self_check_and_the_clipping_never_round_to_tf32(monkeypatch):
    seen, factors = [], clipping.clip_factors

    def noted(*arguments):
        seen.append((torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32))
        return factors(*arguments)

    for user in (clipping, route_check):
        monkeypatch.setattr(user, "clip_factors", noted)
    torch.set_float32_matmul_precision("high")
    try:
        by_product(Net(), records_of(Net), "federation")
        assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == ("high", True)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(seen) == {("highest", False)}


def test_dropout_draws_a_mask_for_each_record(left_out):
    class Drops(Net):
        def forward(self, x):
            return self.head(F.dropout(x, 0.5, self.training))

    moved = clipped_sum(Drops, [(torch.full((6,), 9.0), torch.tensor(0))] * 8)
    assert CLIP < moved.norm() < 0.99 * 8 * CLIP
    assert left_out == [[]]


@pytest.mark.parametrize(
    "draw",
    [lambda x: F.dropout(x, 0.5), lambda x: x + torch.randn_like(x), lambda x: torch.poisson(9 * x.abs())],
    ids=["dropout", "another route", "nothing for zeros"],
)
def test_a_seed_that_the_module_sets_does_not_decide_what_a_private_step_draws(draw):
    class Seeds(Net):
        def on_train_epoch_start(self):
            torch.manual_seed(0)

        def forward(self, x):
            return super().forward(draw(x))

    def trained(records):
        work = {"rounds": 1, "steps": 3, "batch_size": records, "secure_noise": True}
        return parameters(fit(DPSGD(noise_multiplier=1e-6), module=Seeds(), data=[data], **work)[0])

    for records in (1, 4):
        data = TensorDataset(*Net.examples(records))
        assert (trained(records) - trained(records)).norm() > 1e-4


@pytest.mark.parametrize(("kind", "transposes"), [(torch.optim.AdamW, False), (torch.optim.Adam, True)])
def test_adam_takes_the_same_steps_by_its_fused_kernel_and_is_left_as_it_was(kind, transposes):
    class Reorders(Net):
        def on_before_optimizer_step(self, optimizer):
            self.head.weight.grad = self.head.weight.grad.T.contiguous().T

    def trained(**options):
        module = Reorders() if transposes else Net()
        optimizer = kind(module.parameters(), lr=0.01, weight_decay=0.1, amsgrad=True, **options)
        module.configure_optimizers = lambda: optimizer
        return by_product(module, records_of(Net), "federation", steps=3), optimizer.param_groups[0]["fused"]

    (found, fused), (expected, _) = trained(), trained(foreach=False)
    torch.testing.assert_close(found, expected)
    assert fused is None


def test_a_hook_that_takes_the_place_of_dp_sgds_gets_the_batch():
    class Looks(DPSGD):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            sizes.append(len(batch[0]))

    sizes = []
    fit(Looks(noise_multiplier=1), module=Net(), data=[TensorDataset(*Net.examples(6))], rounds=1)
    assert sizes == [6]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_logged_loss_is_the_batchs_and_a_mean_needs_no_second_pass(reduction, monkeypatch):
    passes, call_step = [], sequential.call_step
    monkeypatch.setattr(sequential, "call_step", lambda *arguments: passes.append(1) or call_step(*arguments))

    class Logs(Net):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := F.cross_entropy(self(batch[0]), batch[1], reduction=reduction))
            return loss

    inputs, labels = Net.examples(6)
    outcome = fit(DPSGD(noise_multiplier=1), module=Logs(), data=[TensorDataset(inputs, labels)], rounds=1)[1]
    expected = F.cross_entropy(Logs()(inputs), labels, reduction=reduction).item()
    assert outcome.metrics["train/loss"] == pytest.approx(expected, rel=1e-5)
    assert len(passes) == (reduction == "sum")


@pytest.mark.parametrize("loss", ["mean", "dice"])
def test_by_patient_too_the_logged_loss_is_the_batchs(loss, monkeypatch):
    passes, call_step = [], sequential.call_step
    monkeypatch.setattr(sequential, "call_step", lambda *arguments: passes.append(1) or call_step(*arguments))

    class Logs(Net):
        def loss(self, inputs, labels):
            if loss == "mean":
                return F.cross_entropy(self(inputs), labels)
            found, wanted = self(inputs).sigmoid(), inputs[:, :CLASSES] > 0
            return 1 - 2 * (found * wanted).sum() / (found.sum() + wanted.sum())

        def training_step(self, batch, batch_idx):
            self.log("loss", value := self.loss(*batch))
            return value

    data = TensorDataset(*Net.examples(8))
    data.patients = [0, 1, 1, 2, 2, 2, 2, 2]
    outcome = fit(DPSGD(noise_multiplier=1, unit="patient"), module=Logs(), data=[data], rounds=1, batch_size=8)[1]
    assert outcome.metrics["train/loss"] == pytest.approx(Logs().loss(*data.tensors).item(), rel=1e-5)
    assert len(passes) == (loss == "dice")
