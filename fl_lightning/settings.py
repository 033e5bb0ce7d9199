"""A setting is declared once: its type, default, range and help serve YAML, the command line and Python."""

import copy
import dataclasses
import functools
import math
import operator
import typing
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError

from fl_lightning.errors import SettingError, unknown

_BOUNDS = {
    "above": (operator.gt, "above"),
    "at_least": (operator.ge, "at least"),
    "below": (operator.lt, "below"),
    "at_most": (operator.le, "at most"),
}


def setting(default: Any, help: str, **bounds: float) -> Any:
    """A dataclass field that `Settings` checks. The bounds are `above`, `at_least`, `below` and `at_most`."""
    metadata = {"help": help, "bounds": {_BOUNDS[name]: limit for name, limit in bounds.items()}}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


class Settings:
    """Base of the dataclasses whose `setting` fields are converted and checked when they are built."""

    def __post_init__(self) -> None:
        for field in declared(type(self)):
            setattr(self, field.name, _checked(type(self), field, getattr(self, field.name)))


def declared(cls: type) -> list[dataclasses.Field]:
    """The fields of a class that were declared with `setting`."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return [field for field in fields if "help" in field.metadata]


def default_of(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def describe(cls: type, field: dataclasses.Field) -> str:
    """A setting's help, followed by its choices or its range."""
    limits = [f"{words} {limit:g}" for (_, words), limit in field.metadata["bounds"].items()]
    allowed = ", ".join(_choices(_hints(cls)[field.name]) or limits)
    return field.metadata["help"] + (f" ({allowed})" if allowed else "")


def _checked(cls: type, field: dataclasses.Field, given: Any) -> Any:
    hint = _hints(cls)[field.name]
    takes_list = any(typing.get_origin(part) is list for part in (hint, *typing.get_args(hint)))
    takes_list &= str not in typing.get_args(hint) or typing.get_origin(hint) is list
    given = [given] if takes_list and isinstance(given, int | float | str) and not isinstance(given, bool) else given
    try:
        value = _adapter(hint).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "literal_error":
            raise SettingError(f"{field.name}: {unknown('value', first['input'], _choices(hint))}") from None
        raise SettingError(f"{field.name}: {first['msg'].replace('Input', 'the value')}, got {given!r}") from None
    if isinstance(given, bool) and not isinstance(value, bool):
        raise SettingError(f"{field.name} is not a switch, got {given!r}")
    for number in value if isinstance(value, list) else [value]:
        if isinstance(number, float) and not math.isfinite(number):
            raise SettingError(f"{field.name} must be a finite number, got {given!r}")
        for (holds, words), limit in field.metadata["bounds"].items():
            if isinstance(number, int | float) and not holds(number, limit):
                raise SettingError(f"{field.name} must be {words} {limit:g}, got {given!r}")
    return value


@functools.cache
def _hints(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls)


@functools.cache
def _adapter(hint: Any) -> TypeAdapter:
    return TypeAdapter(hint, config=ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True))


def _choices(hint: Any) -> list[str]:
    if typing.get_origin(hint) is Literal:
        return [str(choice) for choice in typing.get_args(hint)]
    return [choice for part in typing.get_args(hint) for choice in _choices(part)]
