"""Builds a corpus from records that name their class, site, split and patient in text."""

import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fl_lightning.datamodules.corpus import Corpus, Source, Split, key_of
from fl_lightning.datamodules.options import DataOptions
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---", "\u200b\ufeff")
"""Curly quotation marks and dashes as they were typed, without the spaces that have no width."""


@dataclass(frozen=True, kw_only=True)
class Record:
    origin: str
    """Its file, or its table and row. Errors name this and never the patient, as they may end up on a page."""
    label: str
    split: str = "train"
    site: str | None = None
    patient: str | None = None


def folded(name: str) -> str:
    """The same for names that differ only in letter case, spacing, Unicode form or a word processor's marks."""
    return " ".join(unicodedata.normalize("NFKC", name).translate(TYPED).casefold().split())


def corpus_of(records: Sequence[Record], source: Source, options: DataOptions, classes: Sequence[str]) -> Corpus:
    """A corpus that is not read yet. Record i is row i of `source`."""
    sites = sorted({record.site for record in records if record.site is not None}, key=str.casefold)
    class_ids, site_ids = ({name: index for index, name in enumerate(names)} for names in (classes, sites))
    patients = _patients(records, source, options)
    everything = Split(
        torch.arange(len(records)),
        torch.tensor([class_ids[record.label] for record in records]),
        torch.tensor([site_ids[record.site or ""] for record in records]) if sites else None,
        patients,
    )
    splits = {
        name: everything[torch.tensor([record.split == name for record in records])]
        for name in {record.split for record in records}
    }
    unknown = [record for record in records if record.patient is None] if patients is not None else []
    if unknown:
        log.warning(
            "%d of %d examples have no patient id, such as %s. The others are split by patient, but a privacy"
            " guarantee can only be about one example.",
            len(unknown),
            len(records),
            unknown[0].origin,
        )
    corpus = Corpus(
        train=splits["train"],
        class_names=tuple(classes),
        site_names=tuple(sites),
        source=source,
        some_patients_unknown=bool(unknown),
    )
    return corpus.with_splits(splits)


def _patients(records: Sequence[Record], source: Source, options: DataOptions) -> Tensor | None:
    if options.patient_ids == "none" or all(record.patient is None for record in records):
        return None
    numbers, first_seen = [], dict[int, Record]()
    for row, record in enumerate(records):
        if record.patient is None:
            numbers.append(int(source.keys(torch.tensor([row]))))
            continue
        scope = folded(record.site or "") if options.patient_ids == "per_site" else ""
        numbers.append(key_of(f"{scope}\n{folded(record.patient)}".encode(errors="replace")))
        first = first_seen.setdefault(numbers[-1], record)
        if first.split != record.split:
            remedy = "keep each patient in one split"
            if first.site != record.site:
                remedy += " or, if each site numbers its own patients, set data.patient_ids=per_site"
            else:
                remedy += " or, if the ids are placeholders, set data.patient_ids=none"
            raise UserError(
                f"one patient is in two splits: {first.split} at {first.origin}, and {record.split} at"
                f" {record.origin}; {remedy}"
            )
    return torch.tensor(numbers)
