"""Tokens and sentences from an update, planted secrets and membership, on text models that strangers wrote."""

import json
import math
from pathlib import Path

import language_models as lm
import pytest
import torch
import wandb
from tiny_text import causal_model, notes, write_table
from torch import nn
from victims import PureNoise, attacked, verdicts

from fl_lightning import NothingToAttackError, Table, Verdict, callbacks as c
from fl_lightning.callbacks.attacks.text.exposure import exposures
from fl_lightning.callbacks.attacks.text.planting import Planted
from fl_lightning.callbacks.attacks.text.spans import LayerUpdate, Span
from fl_lightning.engine.api.reporting import Disclosure, RoundReport
from fl_lightning.recording import Recording
from fl_lightning.recording.callback import RecordUpdates
from fl_lightning.toolkit.data import DatasetSamples
from helpers import fit

ADAM = torch.optim.AdamW


def read(module, *defences, collate=lm.as_tokenizer_would, held_out=20, count=6, seed=0, **options):
    data = lm.text_data(count, collate, held_out=held_out, seed=seed)
    metrics, outcome = attacked(
        c.AnalyticInversion(searches=0), *defences, module=module, data=data, seed=seed, **options
    )
    return metrics, outcome.attacks[0]


def test_the_span_of_a_rounded_update_holds_its_inputs_and_no_others():
    inputs, others, weights = torch.randn(20, 64), torch.randn(500, 64), torch.randn(64, 90)
    update = (weights + 1e-4 * inputs.T @ torch.randn(20, 90)) - weights
    span = Span.of(LayerUpdate.with_even_rounding(update.double(), weights.double()))
    assert span.rank == 20
    assert span.holds(inputs).all()
    assert not span.holds(others).any()


@pytest.mark.parametrize(
    ("build", "collate", "held_out"),
    [
        (lambda: lm.frozen(lm.gpt2(), "wte", "wpe"), lm.as_tokenizer_would, 20),
        (lambda: lm.with_lora(lm.gpt2(), 80), lm.as_tokenizer_would, 20),
        (lm.llama, lm.as_tokenizer_would, 0),
        (lambda: lm.frozen(lm.llama(), "embed", "lm_head"), lm.padded_left, 20),
        (lm.HandWritten, lm.shifted_pairs, 20),
        (lambda: lm.frozen(lm.HandWritten(), "words"), lm.shifted_pairs, 0),
    ],
    ids=["conv1d", "lora", "llama", "left padding", "hand-written", "no public texts"],
)
def test_one_gradient_gives_back_every_sentence(build, collate, held_out):
    metrics, result = read(build(), collate=collate, held_out=held_out)
    assert metrics["sentences"] == 1
    assert result.verdict is Verdict.LEAKS


def test_a_tied_embedding_gives_the_last_token_too_which_is_never_an_input():
    metrics, _ = read(lm.gpt2(), count=4)
    assert (metrics["sentences"], metrics["tokens"]) == (1, 1)


@pytest.mark.parametrize(
    ("build", "collate", "epochs", "least"),
    [
        (lambda: lm.gpt2(0.1).by(ADAM, 1e-4), lm.as_tokenizer_would, 5, 0.95),
        (lambda: lm.frozen(lm.gpt2(0.1), "wte").by(ADAM, 1e-4), lm.as_tokenizer_would, 5, 0.7),
        (lambda: lm.frozen(lm.HandWritten(0.1), "words", "head"), lm.shifted_pairs, 1, 0.7),
        (lambda: lm.frozen(lm.bert(), "embeddings"), lm.with_classes, 1, 0.95),
        (lm.Recurrent, lm.with_classes, 1, 0.95),
        (lambda: lm.Recurrent(packed=True), lm.with_classes, 1, 0.95),
    ],
    ids=["tied", "frozen embedding", "hand-written", "bert", "lstm", "packed lstm"],
)
def test_dropout_adam_and_an_encoder_leave_the_tokens(build, collate, epochs, least):
    metrics, result = read(build(), collate=collate, epochs=epochs)
    assert metrics["tokens"] >= least > metrics["tokens_floor"]
    assert result.verdict is Verdict.LEAKS


@pytest.mark.parametrize(
    ("build", "collate", "options"),
    [
        (lambda: lm.with_lora(lm.gpt2(), 4), lm.as_tokenizer_would, {}),
        (lambda: lm.with_lora(lm.gpt2(width=32), 2), lm.as_tokenizer_would, {}),
        (lambda: lm.with_soft_prompt(lm.gpt2(width=32)), lm.as_tokenizer_would, {}),
        (lm.HandWritten, lambda rows: lm.shifted_pairs([row % 20 + 1 for row in rows]), {"count": 40}),
        (lambda: lm.frozen(lm.gpt2(), "wte", "wpe").by(torch.optim.SGD, 1e-8), lm.as_tokenizer_would, {}),
    ],
    ids=["low rank", "narrow", "soft prompt", "letters", "mostly rounding"],
)
def test_a_limit_of_the_attack_is_not_called_unbroken(build, collate, options):
    _, result = read(build(), collate=collate, **options)
    assert result.verdict is Verdict.FAILED
    assert "no protection" in result.sentence


@pytest.mark.parametrize("seed", range(3))
def test_pure_noise_is_not_broken(seed):
    assert read(lm.gpt2(width=32), PureNoise(), seed=seed)[1].verdict is Verdict.NOT_BROKEN


class Convolutional(lm.Trains):
    """As Kim (2014) has it, over frozen word vectors."""

    def __init__(self, is_2d):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.is_2d = nn.Embedding.from_pretrained(torch.randn(lm.VOCABULARY, 96), padding_idx=0), is_2d
        self.filters = nn.ModuleList(nn.Conv2d(1, 48, (n, 96)) if is_2d else nn.Conv1d(96, 48, n) for n in (2, 3))
        self.head = nn.Linear(96, 2)

    def training_step(self, batch, batch_idx):
        rows = self.words(batch[0])
        found = [own(rows[:, None] if self.is_2d else rows.mT).flatten(2).amax(2) for own in self.filters]
        return nn.functional.cross_entropy(self.head(torch.cat(found, 1)), batch[1])


@pytest.mark.parametrize("is_2d", [False, True])
def test_convolutions_over_a_frozen_embedding_give_the_tokens_away(is_2d):
    def collate(rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.arange(len(rows)) % 2

    metrics, result = read(Convolutional(is_2d), collate=collate, count=4)
    assert metrics["tokens"] > 0.95
    assert result.verdict is Verdict.LEAKS


class Conditioned(lm.Trains):
    def __init__(self):
        super().__init__()
        self.classes, self.mix, self.pixels = nn.Embedding(10, 8), nn.Linear(8, 8), nn.Linear(64, 8)

    def training_step(self, batch, batch_idx):
        return (self.mix(self.classes(batch[1])) - self.pixels(batch[0].flatten(1))).square().mean()


def test_an_embedding_of_classes_is_not_taken_for_text():
    assert "sentences" not in attacked(c.AnalyticInversion(searches=0, client=0), module=Conditioned())[0]


def test_a_recording_holds_a_tied_weight_once():
    fit(RecordUpdates(folder="recording"), module=lm.gpt2(width=32), data=lm.text_data(held_out=0))
    assert "model.lm_head.weight" not in Recording.open("recording").updates[-1].before()


MARKUP = "<script>alert(1)</script> é 肺"


def test_rebuilt_text_is_shown_as_text_and_only_where_pictures_may_go(cli, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    write_table("notes/train.csv", [["note"], [MARKUP], *([text] for text, _ in notes(3))])
    write_table("notes/test.csv", [["note"], *([text] for text, _ in notes(12, seed=1))])
    config = "data.name=table", "data.root=notes", "data.columns.text=note", f"model.name={causal_model(width=128)}"
    config += "federation.clients=1", "federation.rounds=1", "client.optimizer=sgd", "client.lr=0.1"
    status, output = cli("train", *config, "callbacks.analytic_inversion={}", "record=recording", "output_dir=run")
    wandb.teardown()
    assert status == 0, output
    rows = json.loads(Path("run/media/analytic_inversion_client_0_round_1.json").read_bytes())["rows"]
    assert [MARKUP, MARKUP, "word for word"] in rows
    files = [path for path in Path("run").rglob("*") if path.is_file() and path.parent != Path("run/media")]
    assert [path for path in files if b"alert(1)" in path.read_bytes()] == []
    assert "alert(1)" not in output

    cli("report", "run", "--images", "-o", "asked.html")
    assert Path("asked.html").read_text(encoding="utf-8").count("&lt;script&gt;alert(1)&lt;/script&gt; é 肺") == 2

    gate, quickly = ("--fail-if", "leaks:analytic_inversion"), ("output_dir=examined", "wandb.mode=disabled")
    status, output = cli("examine", "recording", "--config", "run/config.yaml", *quickly, *gate)
    assert status == 1
    assert json.loads(Path("examined/summary.json").read_bytes())["analytic_inversion/sentences"] == 1


@pytest.mark.parametrize("images", [False, True])
def test_texts_go_to_a_service_with_the_pictures_and_not_with_the_metrics(images):
    report = RoundReport(round=1, texts={"attack/client_0": Table(["rebuilt"], [[MARKUP]])})
    assert bool(Disclosure(metrics=not images, images=images).of_report(report).texts) == images


def test_exposure_is_the_logarithm_of_the_candidates_over_the_rank():
    bits = exposures(torch.tensor([2000.0, 499.5, -1.0]), torch.arange(1000.0))
    assert bits.tolist() == pytest.approx([math.log2(1001), math.log2(1001 / 501), 0])


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_secret_is_written_into_the_ids_labels_and_mask_of_its_own_row(side):
    def collate(rows):
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    def batch_of(*rows):
        return DatasetSamples(list(map(torch.tensor, rows)), torch.arange(len(rows)), collate)

    planted = Planted(batch_of([5, 6, 7, 8], [5, 6, 7, 8, 9, 4]), [(11, 12, 13)], torch.tensor([0, -1]))
    torch.testing.assert_close(planted.whole(), batch_of([11, 12, 13, 8], [5, 6, 7, 8, 9, 4]).whole())


def test_planted_secrets_stand_out_and_their_controls_do_not():
    data = lm.text_data(60, lm.shifted_pairs, clients=2, longest=12, held_out=20)
    module = lm.HandWritten().by(ADAM, 5e-3)
    metrics, outcome = attacked(c.SecretExposure(), module=module, data=data, batch_size=16, rounds=4)
    assert metrics["exposure"] > 9
    assert metrics["exposure_floor"] < 2.5
    assert metrics["extracted"] > 0
    assert verdicts(outcome) == {"exposure": Verdict.LEAKS}


def test_a_model_that_learnt_nothing_exposes_nothing():
    data = lm.text_data(60, longest=12, held_out=20)
    _, outcome = attacked(c.SecretExposure(), PureNoise(), module=lm.gpt2(width=32), data=data)
    assert verdicts(outcome) == {"exposure": Verdict.NOT_BROKEN}


def test_secrets_that_training_hardly_drew_are_not_called_unbroken():
    data = lm.text_data(60, longest=12, held_out=20)
    _, outcome = attacked(c.SecretExposure(), PureNoise(), module=lm.gpt2(width=32), data=data, batch_size=4, steps=1)
    assert verdicts(outcome) == {"exposure": Verdict.FAILED}


def test_a_classifier_has_no_secrets_to_plant():
    with pytest.raises(NothingToAttackError, match="needs a language model"):
        fit(c.SecretExposure())


def test_membership_scores_a_language_model_by_its_own_loss(monkeypatch):
    monkeypatch.setattr("fl_lightning.callbacks.attacks.membership.final_model.REFERENCE_STEPS", 5)
    attack, data = c.MembershipInference(gradient_rounds=0), lm.text_data(30, lm.shifted_pairs, held_out=40, longest=20)
    _, outcome = attacked(attack, module=lm.HandWritten().by(ADAM, 3e-3), data=data, batch_size=16, epochs=6)
    assert verdicts(outcome) == {"membership_update": Verdict.LEAKS, "membership_global": Verdict.LEAKS}
