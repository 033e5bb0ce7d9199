"""Reads one CSV or Excel file into a header and rows of text."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import charset_normalizer

from fl_lightning.datamodules.records import folded
from fl_lightning.datamodules.tables.cells import WorkbookNumber
from fl_lightning.errors import UserError, unknown

WORKBOOK_SUFFIXES = {".ods", ".xls", ".xlsb", ".xlsm", ".xlsx"}
TABLE_SUFFIXES = {".csv", ".tsv", *WORKBOOK_SUFFIXES}
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
SEPARATORS = ",;\t|"
TITLE_ROWS = 50
"""How far down the header may be."""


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

    def find(self, name: str) -> int | None:
        found = [index for index, key in enumerate(self.keys) if key == column_key(name)]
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
        tops = {name: list(itertools.islice(rows, TITLE_ROWS)) for name, rows in grids.items()}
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
        rows = [row for row in (*tops[name], *grids[name]) if row.number > header.number]
    except OSError as error:
        raise UserError(f"cannot read the table {path}: {error.strerror or error}") from error
    except csv.Error as error:
        raise UserError(f"cannot read the table {path}: {error}; is a quotation mark not closed?") from error
    if not (body := list(_body(rows, header, path))):
        raise UserError(f"the table {path} has no rows below its header")
    return Sheet(path, header.cells, body, None if in_workbook else name)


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
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        grids = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}
    except CalamineError as error:
        raise UserError(f"cannot read the workbook {path}: {error}") from error
    return {
        name: (Row(number, [_cell_text(value) for value in values]) for number, values in enumerate(grid, 1))
        for name, grid in grids.items()
    }


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        return WorkbookNumber(int(value) if value.is_integer() else value)
    return str(value).strip()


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


def _body(rows: Sequence[Row], header: Row, path: Path) -> Iterator[Row]:
    """The rows that hold data, each as wide as the header."""
    width = len(header.cells)
    for row in rows:
        if any(row.cells[width:]):
            raise UserError(
                f"{path}, row {row.number} has {len(row.cells)} cells, and the header {width}; a cell that holds the"
                " separator needs quotation marks"
            )
        if len(row.cells) < width and row.cells and "\n" in row.cells[-1]:
            raise UserError(f"{path}, row {row.number} runs on over the next lines; is a quotation mark not closed?")
        cells = [*row.cells[:width], *[""] * (width - len(row.cells))]
        # Exports that were pasted together repeat their header.
        if any(cells) and cells != header.cells:
            yield Row(row.number, cells)
