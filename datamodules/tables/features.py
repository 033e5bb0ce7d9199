"""A table's own columns as features: numbers, categories and missing values."""

import logging
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fl_lightning.datamodules.corpus import Split, key_of
from fl_lightning.datamodules.options import DataOptions
from fl_lightning.datamodules.tables import cells
from fl_lightning.datamodules.tables.sheet import Sheet, column_key
from fl_lightning.engine.data.identity import folded
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

FARTHEST = 6.0
"""Numbers are clipped at so many standard deviations."""
MOST_CATEGORIES = 100


@dataclass(frozen=True)
class Value:
    """A cell that is not missing."""

    category: str
    number: float | None
    unit: str = ""

    @property
    def key(self) -> str:
        return self.category if self.number is None else f"{self.number:.12g}"


@dataclass(frozen=True, kw_only=True)
class Feature:
    """How one column is encoded.

    Args:
        name: The column's.
        categories: One input for each, and none lit for any other. None for a number, which is standardized.
        mean: A number's centre, which also stands in where it is missing.
        spread: Its standard deviation.
        unit: What may be typed beside a number.
        marks_missing: Whether one more input says that the value is missing.
    """

    name: str
    categories: Sequence[str] | None = None
    mean: float = 0.0
    spread: float = 1.0
    unit: str = ""
    marks_missing: bool = False

    def __str__(self) -> str:
        return f"{self.name} ({len(self.categories)} categories)" if self.categories else self.name

    def encode(self, value: Value | None) -> list[float]:
        mark = [float(value is None)] * self.marks_missing
        if self.categories is not None:
            return [float(value is not None and value.category == known) for known in self.categories] + mark
        if value is None or value.category == "none":
            return [0.0, *[1.0] * self.marks_missing]
        if value.number is None or value.unit not in ("", self.unit):
            raise ValueError(
                f"'{value.category}' in column '{self.name}' is no number{self.unit and f' of {self.unit}'}; mend it,"
                " or list the column in data.categorical or data.ignore"
            )
        return [max(-FARTHEST, min((value.number - self.mean) / self.spread, FARTHEST)), *mark]


@dataclass(frozen=True)
class FeatureReading:
    features: Sequence[Feature]
    decided_by_training: str | None = None

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls([Feature(**feature) for feature in stored["features"]])

    def as_dict(self) -> dict[str, Any]:
        return {"kind": "features", "features": [asdict(feature) for feature in self.features]}


@dataclass(frozen=True)
class FeatureRows:
    """Rows of tables as a source of examples.

    Args:
        names: The feature columns.
        rows: Each row's values, in that order. None is a missing one.
        origins: Each row's table and number.
    """

    names: Sequence[str]
    rows: Sequence[Sequence[Value | None]]
    origins: Sequence[str]

    @classmethod
    def of(cls, sheets: Sequence[Sheet], names: Sequence[str], decimal: str | None) -> Self:
        rows, origins = [], []
        for sheet in sheets:
            columns = [sheet.column(name) for name in names]
            texts = (row.cells[column] for row in sheet.rows for column in columns)
            mark = decimal or cells.decimal_mark(texts, sheet.separator)
            known: dict[tuple[type, str], Value | None] = {}
            for row in sheet.rows:
                origins.append(sheet.origin(row))
                own = [(type(row.cells[column]), row.cells[column]) for column in columns]
                try:
                    known |= {cell: _value(cell[1], mark) for cell in own if cell not in known}
                except ValueError as error:
                    raise UserError(f"{origins[-1]}: {error}") from error
                rows.append([known[cell] for cell in own])
        return cls(names, rows, origins)

    def keys(self, rows: Tensor) -> Tensor:
        texts = ([value and value.key for value in self.rows[row]] for row in rows.tolist())
        return torch.tensor([key_of(ascii(text).encode()) for text in texts], dtype=torch.long)

    def fit(self, held_out: Split, train: Split, options: DataOptions) -> FeatureReading:
        categorical = {column_key(name) for name in options.categorical}
        columns = zip(*(self.rows[row] for row in held_out.inputs.tolist()), strict=True)
        people = (held_out.inputs if held_out.patients is None else held_out.patients).tolist()
        fitted = {
            name: _fit(name, values, people, categorical=column_key(name) in categorical)
            for name, values in zip(self.names, columns, strict=True)
        }
        features = [feature for feature in fitted.values() if feature is not None]
        if unused := [name for name, feature in fitted.items() if feature is None]:
            log.warning("Left out, as the held-out rows have no values there or too few repeat: %s.", ", ".join(unused))
        if not features:
            raise UserError(f"{options.root} has no usable features; if it lists images, set data.columns.image")
        log.info("The features are: %s.", ", ".join(map(str, features[:50])))
        return FeatureReading(features)

    def read(self, rows: Tensor, reading: FeatureReading, cache: str) -> Tensor:
        columns = [(self.names.index(feature.name), feature) for feature in reading.features]
        encoded = []
        for row in rows.tolist():
            try:
                encoded.append([x for column, feature in columns for x in feature.encode(self.rows[row][column])])
            except ValueError as error:
                raise UserError(f"{self.origins[row]}: {error}") from error
        return torch.tensor(encoded, dtype=torch.float32)


def _value(cell: str, mark: str | None) -> Value | None:
    if cells.is_missing(cell):
        return None
    amount, unit = cells.with_unit(cell)
    if (number := cells.number(amount, mark)) is None:
        return Value(folded(cell), None)
    return Value(f"{number:.12g} {folded(unit)}".strip(), number, folded(unit))


def _fit(name: str, values: Sequence[Value | None], people: Sequence[int], *, categorical: bool) -> Feature | None:
    """`people` holds each value's patient or, where those are not known, its row."""
    present = [value for value in values if value is not None]
    unit = statistics.mode([value.unit for value in present if value.unit] or [""])
    unit = unit if sum(value.unit == unit for value in present) > len(present) / 2 else ""
    numbers = [value.number for value in present if value.number is not None and value.unit in ("", unit)]
    if not categorical and len(numbers) > sum(value.category != "none" for value in present) / 2:
        mean, spread = statistics.fmean(numbers), statistics.pstdev(numbers)
        return Feature(name=name, mean=mean, spread=spread or 1.0, unit=unit, marks_missing=len(numbers) < len(values))
    # What only one person has is a name, a date or free text, and must not be stored with the model.
    held = {(value.category, person) for value, person in zip(values, people, strict=True) if value is not None}
    counts = Counter(category for category, _ in held)
    common = sorted((category for category in counts if counts[category] > 1), key=lambda key: (-counts[key], key))
    categories = sorted(common[:MOST_CATEGORIES])
    if not categories or (not categorical and len(counts) > max(len(held) / 2, 10)):
        return None
    return Feature(name=name, categories=categories, marks_missing=len(present) < len(values))
