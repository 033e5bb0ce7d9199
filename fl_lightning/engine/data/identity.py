"""Tells which ids name one person, however a spreadsheet has respelled them."""

import re
import unicodedata
from decimal import Decimal

TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---", "\u200b\ufeff")
"""Curly quotation marks and dashes as they were typed, without the spaces that have no width."""
KEPT_AS_TEXT = re.compile(r"=\"(.*)\"|\"(.*)\"|'(.*?)'?")
GROUPED = re.compile(r"([1-9]\d{0,2}([.,'])(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,]0*)?")
"""A whole number with thousands marks, and perhaps decimals that are zero."""
NUMBER = re.compile(r"\+?\d{1,60}([.,]\d{0,60})?(e[-+]\d{1,2})?")


def folded(name: str) -> str:
    """The same for names that differ only in letter case, spacing, Unicode form or a word processor's marks."""
    return " ".join(unicodedata.normalize("NFKC", name).translate(TYPED).casefold().split())


def canonical_id(written: object) -> str:
    """One spelling for an id of any type: 0000008, 8, 8.0, '8, 8,00 and 8E+00 are all 8, and `P 12` is `p12`."""
    value = written.item() if hasattr(written, "item") else written
    text = folded(value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)).replace(" ", "")
    if match := KEPT_AS_TEXT.fullmatch(text):
        text = match[match.lastindex or 0]
    if not isinstance(value, float) and (match := GROUPED.fullmatch(text)):
        text = match[1].replace(match[2], "")
    if not NUMBER.fullmatch(text):
        return text
    whole, _, decimals = f"{Decimal(text.replace(',', '.')):f}".partition(".")
    return f"{whole}.{decimals.rstrip('0')}".removesuffix(".")
