"""Dataclass fields that are also flags. The command line takes its names and help from them."""

import dataclasses
import numbers
import types
import typing
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from jaxdp.errors import InputError, spelt

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Group = TypeVar("Group", bound="DataclassInstance")
Factors = tuple[float, ...]
# For each type of option, the values that Python code may give, and their description.
_ACCEPTED: dict[type, tuple[Any, str]] = {
    str: (str, "a string, as the flag takes it"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    bool: (bool, "True or False"),
    tuple: (tuple | list, "a list of numbers"),
}


def option(
    help: str, default: Any = dataclasses.MISSING, choices: Iterable[str] = (), flag: str = ""
) -> Any:
    """Returns a field that is also a flag.

    Args:
        help: the flag's help.
        default: leave it out if it depends on the model or the data, and describe it in `help`.
        choices: the values that are allowed, if they are few.
        flag: the flag's name, if it is not the field's.
    """
    return dataclasses.field(
        default=default, metadata={"help": help, "choices": choices, "flag": flag}
    )


def fields_by_flag(group: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.metadata.get("flag") or field.name: field for field in dataclasses.fields(group)}


def type_of(field: dataclasses.Field[Any]) -> type:
    """An option's type, without None and without the type of its items."""
    kind: Any = field.type
    if isinstance(kind, types.UnionType):
        kind = typing.get_args(kind)[0]
    return typing.get_origin(kind) or kind


def check_options(group: Any, values: Mapping[str, Any]) -> None:
    """Refuses the values that a command line's parser would. Python code has no such parser."""
    for flag, field in fields_by_flag(group).items():
        if not field.metadata or (value := values[flag]) is None:
            continue
        accepted, description = _ACCEPTED[type_of(field)]
        if not isinstance(value, accepted):
            raise InputError(f"{spelt(flag)}={value!r} has the wrong type. Give {description}.")
        if (choices := field.metadata["choices"]) and value not in choices:
            raise InputError(f"{spelt(flag)}={value} is unknown. Use one of: {', '.join(choices)}.")


def defaults_of(group: Any) -> dict[str, Any]:
    """Each flag's default. It is None for a field that has none."""
    return {
        flag: None if field.default is dataclasses.MISSING else field.default
        for flag, field in fields_by_flag(group).items()
    }


def from_flags(group: type[Group], values: Mapping[str, Any]) -> Group:
    """Fills a group's fields from their flags. One that is None or absent keeps its default."""
    fields = fields_by_flag(group).items()
    return group(
        **{field.name: values[flag] for flag, field in fields if values.get(flag) is not None}
    )


def to_flags(group: Any) -> dict[str, Any]:
    return {flag: getattr(group, field.name) for flag, field in fields_by_flag(group).items()}
