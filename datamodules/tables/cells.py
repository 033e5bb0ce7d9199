"""What a cell's text means: a missing value, a number, a class or an id."""

import math
import re
import unicodedata
from collections.abc import Iterable

MISSING = {"", "?", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "n.a.", "nan", "null", "#n/a", "<na>"}
SPREADSHEET_ERRORS = {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
"""A thousand and something, or a number with three decimals."""
NUMBERS = {
    mark: re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([{group} '’]\d{{3}})+)(\{mark}\d*)?([eE][-+]?\d+)?")  # noqa: RUF001
    for mark, group in ((".", ","), (",", "."))
}
"""By decimal mark."""


class WorkbookNumber(str):
    """A cell that its workbook stores as a number. It has a decimal point, whatever the text cells have."""


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING or cell in SPREADSHEET_ERRORS


def with_unit(cell: str) -> tuple[str, str]:
    """The number and the unit of `72 kg` or `$5`; else the cell and no unit."""
    if match := re.fullmatch(r"([$€£¥])\s*(.*\d)", cell):
        return match[2], match[1]
    match = re.fullmatch(r"(.*?\d)(?:\s+([^\d\s%]\S*)|([$€£¥]))", cell)
    return (match[1], match[2] or match[3]) if match else (cell, "")


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that it can be read with."""
    if isinstance(cell, WorkbookNumber):
        return dict.fromkeys(NUMBERS, float(cell))
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    digits, unit = text.removesuffix("%").strip(), 100 if text.endswith("%") else 1
    if not re.match(r"[-+]?[.,]?\d", digits):
        return {}
    values = {
        mark: float(re.sub(rf"[^-+\deE{mark}]", "", digits).replace(",", ".")) / unit
        for mark, pattern in NUMBERS.items()
        if pattern.fullmatch(digits)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}


def decimal_mark(cells: Iterable[str], separator: str | None) -> str | None:
    """The mark that settles a file's ambiguous numbers, or None where it does not show one.

    No one cell can turn one mark into the other: a file that has ambiguous numbers is read one way, or refused.
    """
    cells = {with_unit(text)[0] for text in {cell for cell in cells if not isinstance(cell, WorkbookNumber)}}
    shown = {mark for cell in cells if len(marks := readings(cell)) == 1 for mark in marks}
    written = {match[1] for cell in cells if (match := AMBIGUOUS.fullmatch(cell))}
    if separator == "," and written != {","}:
        shown.add(".")
    return shown.pop() if len(shown) == 1 else None


def number(cell: str, mark: str | None) -> float | None:
    """None if the cell holds no number. It raises ValueError if that depends on a mark that is not known."""
    values = readings(cell)
    if len(set(values.values())) < 2:
        return next(iter(values.values()), None)
    if mark is None:
        raise ValueError(f"'{cell}' may be {values['.']:g} or {values[',']:g}; set data.decimal to '.' or ','")
    return values[mark]


def plain(cell: str) -> str:
    """A class or a category, with a whole number written one way: 1, 1.0, +1 and 1,00 are all 1."""
    match = re.fullmatch(r"\+?(-?\d{1,18})([.,]0*)?([eE][-+]0+)?", cell)
    return str(int(match[1])) if match else " ".join(unicodedata.normalize("NFC", cell).split())


def identifier(cell: str) -> str:
    """An id or a file's name, without the marks that keep a spreadsheet from dropping its leading zeros."""
    if (scientific := re.fullmatch(r"\d[.,](\d+)E\+(\d{1,3})", cell)) and len(scientific[1]) < int(scientific[2]):
        raise ValueError("a spreadsheet has rounded its id to a few digits; export that column as text")
    match = re.fullmatch(r"=\"(.*)\"|'(\d+)|(\d+)[.,]0", cell)
    return match[match.lastindex or 0] if match else cell
