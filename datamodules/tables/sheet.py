"""Reads one CSV or Excel file into a header and rows of text."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import charset_normalizer

from fl_lightning.datamodules.records import folded
from fl_lightning.datamodules.tables.cells import WorkbookNumber
from fl_lightning.datamodules.tables.workbook import read_workbook
from fl_lightning.errors import UserError, unknown
from fl_lightning.files import unpacking_limit

WORKBOOK_SUFFIXES = {".ods", ".xls", ".xlsb", ".xlsm", ".xlsx"}
TABLE_SUFFIXES = {".csv", ".tsv", *WORKBOOK_SUFFIXES}
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
SEPARATORS = ",;\t|"
TITLE_ROWS = 50
"""How far down the header may be."""
MAX_PADDING = 10_000_000
"""How many empty cells may be added to rows that are shorter than their header."""


@dataclass(frozen=True)
class Row:
    number: int
    """As a spreadsheet counts, from 1."""
    cells: Sequence[str]


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: Sequence[str]
    rows: Sequence[Row]
    separator: str | None
    """None for a workbook."""

    @cached_property
    def keys(self) -> list[str]:
        return [column_key(name) for name in self.header]

    @cached_property
    def _columns(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for index, key in enumerate(self.keys):
            columns.setdefault(key, []).append(index)
        return columns

    def find(self, name: str) -> int | None:
        found = self._columns.get(column_key(name), [])
        if len(found) > 1:
            raise UserError(f"{self.path} has {len(found)} columns named '{name}'; keep one")
        return found[0] if found else None

    def column(self, name: str) -> int:
        if (index := self.find(name)) is None:
            raise UserError(f"{self.path}: {unknown('column', name, filter(None, self.header))}")
        return index

    def origin(self, row: Row) -> str:
        return f"{self.path}, row {row.number}"


def column_key(name: str) -> str:
    """The same for `Patient ID`, `patient_id` and `PatientId`."""
    return re.sub(r"[\s_-]", "", folded(name))


def read_sheet(path: Path, landmarks: Sequence[str], encoding: str | None = None) -> Sheet:
    """The table whose header names one of `landmarks`. That tells the header from a title, and the separator."""
    try:
        grids = _workbook_grids(path) if path.suffix.lower() in WORKBOOK_SUFFIXES else _text_grids(path, encoding)
        tops = _tops(grids, landmarks)
        headers = {name: header for name, top in tops.items() if (header := _header(top, landmarks))}
        if not headers:
            raise _no_header(path, landmarks, [row for top in tops.values() for row in top])
        in_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
        if in_workbook and len(headers) > 1:
            raise UserError(
                f"{path} has such a table on each of the sheets {', '.join(headers)}; keep one sheet a file"
            )
        name = max(headers, key=lambda name: _width(headers[name]))
        header = headers[name]
        rows = [row for row in (*tops[name], *grids[name]) if row.number > header.number and any(row.cells)]
    except OSError as error:
        raise UserError(f"cannot read the table {path}: {error.strerror or error}") from error
    except csv.Error as error:
        raise UserError(f"cannot read the table {path}: {error}; is a quotation mark not closed?") from error
    if in_workbook:
        header = _padded(header, max(len(row.cells) for row in (header, *rows)))
    if not (body := list(_body(rows, header, path, in_workbook=in_workbook))):
        raise UserError(f"the table {path} has no rows below its header")
    return Sheet(path, header.cells, body, None if in_workbook else name)


def _tops(grids: Mapping[str, Iterator[Row]], landmarks: Sequence[str]) -> dict[str, list[Row]]:
    """Each grid's first rows. Under a wrong separator, a wide table's line is one cell, and too long for `csv`."""
    tops, errors = {}, []
    for name, rows in grids.items():
        try:
            tops[name] = list(itertools.islice(rows, TITLE_ROWS))
        except csv.Error as error:
            errors.append(error)
    if errors and not any(_header(top, landmarks) for top in tops.values()):
        raise errors[0]
    return tops


def _text_grids(path: Path, encoding: str | None) -> dict[str, Iterator[Row]]:
    """The file's rows under each separator."""
    content = path.read_bytes()
    decoded = charset_normalizer.from_bytes(content, cp_isolation=[encoding] if encoding else ENCODINGS, threshold=1)
    text = str(decoded.best() or "")
    if content and text.count("\0") >= len(text) / 3:
        raise UserError(
            f"{path} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}; save it as CSV UTF-8, or set"
            " data.encoding"
        )

    def rows(separator: str) -> Iterator[Row]:
        reader = csv.reader(
            io.StringIO(text.replace("\0", "").rstrip("\x1a"), newline=""), delimiter=separator, skipinitialspace=True
        )
        return (Row(number, [cell.strip() for cell in cells]) for number, cells in enumerate(reader, 1))

    return {separator: rows(separator) for separator in SEPARATORS if separator in text or separator == ","}


def _workbook_grids(path: Path) -> dict[str, Iterator[Row]]:
    """Each visible sheet's rows."""
    memory = unpacking_limit(path)
    try:
        sheets = read_workbook(path, memory)
    except MemoryError:
        raise UserError(
            f"the workbook {path} takes more than {memory // 2**20} MiB to read, too much for its size. Delete any"
            " stray cell far from the table (Ctrl+End goes to a sheet's last cell), or save the table as CSV"
        ) from None
    except ValueError as error:
        raise UserError(f"cannot read the workbook {path}: {error}") from error
    text_of = lru_cache(4096)(_cell_text)  # Most columns repeat a few values, which then share their memory.
    return {name: (Row(number, list(map(text_of, row))) for number, row in rows) for name, rows in sheets.items()}


def _cell_text(value: float | str) -> str:
    if isinstance(value, float):
        return WorkbookNumber(int(value) if value.is_integer() else value)
    return value.strip()


def _width(row: Row) -> int:
    return sum(map(bool, row.cells))


def _header(top: Sequence[Row], landmarks: Sequence[str]) -> Row | None:
    wanted = {column_key(name) for name in landmarks}
    naming = [row for row in top if wanted & {column_key(cell) for cell in row.cells}]
    # A title may be the landmark's word alone, and in a table of one column so is the header.
    return next((row for row in naming if _width(row) > 1), naming[0] if naming else None)


def _no_header(path: Path, landmarks: Sequence[str], rows: Sequence[Row]) -> UserError:
    widest = max(rows, key=_width, default=None)
    if widest is None or not _width(widest):
        return UserError(f"the table {path} is empty")
    problem = unknown("column", landmarks[0], [cell for cell in widest.cells if cell][:50])
    return UserError(f"{path}, row {widest.number}: {problem} (data.columns names the columns, in a header row)")


def _body(rows: Sequence[Row], header: Row, path: Path, *, in_workbook: bool) -> Iterator[Row]:
    """The rows that hold data, each as wide as the header."""
    width = len(header.cells)
    given = sum(len(row.cells) for row in rows)
    if len(rows) * width > MAX_PADDING + 10 * given:
        raise UserError(f"{path} is {width:,} columns wide, and its rows are far shorter; delete the stray cells")
    for row in rows:
        if any(row.cells[width:]):
            raise UserError(
                f"{path}, row {row.number} has {len(row.cells)} cells, and the header {width}; a cell that holds the"
                " separator needs quotation marks"
            )
        if not in_workbook and len(row.cells) < width and "\n" in row.cells[-1]:
            raise UserError(f"{path}, row {row.number} runs on over the next lines; is a quotation mark not closed?")
        # Exports that were pasted together repeat their header.
        if (padded := _padded(row, width)).cells != header.cells:
            yield padded


def _padded(row: Row, width: int) -> Row:
    return Row(row.number, [*row.cells[:width], *[""] * (width - len(row.cells))])
