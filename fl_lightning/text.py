"""Makes text that holds users' names and cells fit for a terminal."""

import re

CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Those that a terminal obeys, that reorder a line, or that cannot be encoded. A line feed is not among them."""
LONG_VALUE = re.compile(r"(?<!\w)'[^']{300,}'|\S{500,}")
MAX_MESSAGE = 4000


def printable(text: str) -> str:
    r"""The text with each control character spelt out, as in `\x1b`."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def brief(message: str) -> str:
    """A printable message. A long value loses its middle, so that the place and the remedy around it stay in view."""
    message = LONG_VALUE.sub(lambda match: _without_middle(match[0], 60), printable(message))
    return message if len(message) <= MAX_MESSAGE else _without_middle(message, 400)


def say(text: str) -> None:
    """Prints a command's result."""
    print(printable(text))


def _without_middle(text: str, kept: int) -> str:
    return f"{text[:kept]}[... {len(text) - 2 * kept:,} characters ...]{text[-kept:]}"
