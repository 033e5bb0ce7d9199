"""Takes a corpus from its files to its final splits, in a way that gives no training example a say about another.

A privacy guarantee compares two data sets that differ in one record or patient. It is void if that one also moves
another across a split, or changes the scale that the others are read at.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fl_lightning.datamodules.corpus import Corpus, Reading, Split
from fl_lightning.datamodules.options import DataOptions, spellings_of
from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.data.federated import lots_of
from fl_lightning.engine.data.identity import folded
from fl_lightning.errors import UserError

TEST_FRACTION = 0.2
VALIDATION_FRACTION = 0.1
FEWEST_OF_A_CLASS = 3
DECIDED_BY_ALL = "with data.decide_from=all they decide the split and the scale; set data.decide_from=held_out"


def prepare(corpus: Corpus, options: DataOptions) -> Corpus:
    """The decoded examples that a run uses, with `test` as the split that is reported.

    Without `options.hold_out`, no split is cut from the training set, and there may be no test set.
    """
    corpus = _with_declared_classes(corpus, options)
    if corpus.private and options.decide_from == "all":
        corpus = replace(read(fitted(corpus, options), options), decided_by_training=DECIDED_BY_ALL)
    if options.hold_out and corpus.test is None and corpus.validation is None:
        corpus = _hold_out(corpus, "test", TEST_FRACTION, options)
    corpus = fitted(corpus, options)

    if corpus.test is None and options.evaluate_on == "test":
        corpus = replace(corpus, validation=None, test=corpus.validation)
    if options.hold_out and corpus.validation is None and (options.evaluate_on == "validation" or options.sensitivity):
        corpus = _hold_out(corpus, "validation", VALIDATION_FRACTION, options)
    if options.evaluate_on == "validation":
        corpus = replace(corpus, validation=None, test=corpus.validation)
    if options.hold_out:
        _check_enough(corpus, options)
        corpus = replace(corpus, decided_by_training=corpus.decided_by_training or _rare_class(corpus, options))

    limits = {"train": options.train_samples, "validation": options.test_samples, "test": options.test_samples}
    used = {name: _limited(split, limits[name], corpus.shuffled) for name, split in corpus.splits().items() if split}
    rows = {name: split.inputs for name, split in used.items()}
    return decoded(replace(corpus.with_splits(used), unread=corpus, limited_rows=rows), options)


def decoded(corpus: Corpus, options: DataOptions) -> Corpus:
    """A fitted corpus, read and at its final size."""
    splits = read(corpus, options).splits()
    resized = {name: split.resized(options.image_size, options.cache) for name, split in splits.items()}
    return replace(corpus.with_splits(resized), source=None)


def read_again(corpus: Corpus, reading: Reading | None, options: DataOptions) -> Corpus:
    """The examples of a prepared corpus by another reading. It is the same corpus if that reads them alike."""
    unread, rows = corpus.unread, corpus.limited_rows
    if reading is None or corpus.reading is None or reading.as_dict() == corpus.reading.as_dict():
        return corpus
    assert unread is not None and rows is not None
    splits = {name: replace(split, inputs=rows[name]) for name, split in corpus.splits().items()}
    return decoded(replace(corpus.with_splits(splits), source=unread.source, reading=reading), options)


def fitted(corpus: Corpus, options: DataOptions) -> Corpus:
    """The corpus with the reading that its held-out examples call for."""
    if corpus.source is None or corpus.reading is not None:
        return corpus
    held_out = [split for name, split in corpus.splits().items() if name != "train" and split]
    if options.decide_from == "all" or not corpus.private:
        held_out.append(corpus.train)
    elif not held_out:
        held_out = [_hold_out(corpus, "test", TEST_FRACTION, options).test or corpus.train]
    reading = corpus.source.fit(Split.joined(held_out), corpus.train, options)
    return replace(
        corpus, reading=reading, decided_by_training=corpus.decided_by_training or reading.decided_by_training
    )


def read(corpus: Corpus, options: DataOptions) -> Corpus:
    """Decodes the rows of a fitted corpus."""
    if corpus.source is None:
        return corpus
    splits = {
        name: replace(split, inputs=corpus.source.read(split.inputs, corpus.reading, options.cache))
        for name, split in corpus.splits().items()
    }
    return replace(corpus.with_splits(splits), source=None)


def _hold_out(corpus: Corpus, name: str, fraction: float, options: DataOptions) -> Corpus:
    """Makes the split `name` out of the training set. Each patient, or else each example, draws its own lot."""
    train, decided = corpus.train, corpus.decided_by_training
    if train.patients is None and name == "validation" and corpus.shuffled:
        cut = round(len(train) * (1 - fraction))
        rest, held = train[:cut], train[cut:]
    elif train.patients is None and (options.decide_from == "all" or not corpus.private):
        corpus = read(fitted(corpus, options), options)
        rest, held = corpus.train.held_out(fraction, name)
    else:
        keys = _unit_keys(corpus)
        lots = lots_of(keys, name)
        rest, held = train.divided(lots < fraction, lots_of(keys, "order"))
        if not rest or not held:
            rest, held = train.held_out(fraction, name, lots)
            decided = f"so few examples cannot be split by lot; give the data a {name} split of its own"
    return replace(corpus.with_splits(corpus.splits() | {"train": rest, name: held}), decided_by_training=decided)


def _unit_keys(corpus: Corpus) -> Tensor:
    train = corpus.train
    if train.patients is not None:
        return train.patients
    return train.content_keys() if corpus.source is None else corpus.source.keys(train.inputs)


def _limited(split: Split, limit: int | None, shuffled: bool) -> Split:
    if limit is None or limit >= len(split):
        return split
    return split[slice(limit) if shuffled else Streams(0).shared("limit").permutation(len(split))[:limit]]


def _check_enough(corpus: Corpus, options: DataOptions) -> None:
    train = corpus.train
    if train and corpus.test:
        return
    if train.patients is None:
        raise UserError(f"{options.root} has too few examples ({len(train)}) to hold any out for testing")
    raise UserError(
        f"{options.root} has too few patients ({len(train.patients.unique())}) to hold any out for testing; if its"
        " ids are placeholders, set data.patient_ids=none"
    )


def _with_declared_classes(corpus: Corpus, options: DataOptions) -> Corpus:
    """The classes that `data.ranges` lists, in its order and spelling, whether or not the examples have them all."""
    if (listed := options.ranges.get(corpus.label_column)) is None or corpus.train.labels.ndim != 1:
        return corpus
    spellings = [spellings_of(value) for value in listed]
    ids = [
        next((n for n, known in enumerate(spellings) if folded(name) in map(folded, known)), -1)
        for name in corpus.class_names
    ]
    if -1 in ids:
        raise UserError(f"data.ranges.{corpus.label_column} lacks the class '{corpus.class_names[ids.index(-1)]}'")
    splits = {name: replace(split, labels=torch.tensor(ids)[split.labels]) for name, split in corpus.splits().items()}
    return replace(corpus.with_splits(splits), class_names=tuple(known[0] for known in spellings))


def _rare_class(corpus: Corpus, options: DataOptions) -> str | None:
    """The model has a named output for each class. That is the task's definition, unless it singles people out."""
    if not corpus.private or corpus.train.labels.ndim != 1 or corpus.label_column in options.ranges:
        return None
    everyone = Split.joined([replace(split, inputs=split.labels) for split in corpus.splits().values()])
    people = torch.arange(len(everyone)) if everyone.patients is None else everyone.patients
    holders = torch.stack([everyone.labels, people]).unique(dim=1)[0].bincount()
    for label in torch.where((holders > 0) & (holders < (FEWEST_OF_A_CLASS if options.version > 1 else 2)))[0]:
        return (
            f"class '{corpus.class_names[label]}' has fewer than {FEWEST_OF_A_CLASS} records or patients, whom the"
            " model's outputs would show; merge it with another, or list the classes in"
            f" data.ranges.{corpus.label_column}"
        )
    return None
