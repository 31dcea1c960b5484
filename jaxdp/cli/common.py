"""Flags that mean the same in every command."""

import dataclasses
import functools
import os
import time
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from absl import flags

from jaxdp.cli.devices import define_device_flags
from jaxdp.training import options

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from jaxdp.training.settings import Settings

Fields = TypeVar("Fields", bound="DataclassInstance")


class _Factors(flags.ArgumentParser):
    def parse(self, argument: str) -> tuple[float, ...]:
        try:
            return tuple(map(float, argument.split(",")))
        except ValueError:
            raise ValueError("Give numbers with commas between them, such as 1,0.8,0.6") from None


class Definer:
    """absl's `DEFINE_` functions, bound to one command's flags.

    Attributes:
        title: the heading in `--help` of the flags that are defined next.
        titles: each flag's heading.
    """

    def __init__(self) -> None:
        self.values, self.title, self.titles = flags.FlagValues(), "", dict[str, str]()
        self.text, self.texts = self._bound(flags.DEFINE_string), self._bound(flags.DEFINE_multi_string)
        self.number, self.count = self._bound(flags.DEFINE_float), self._bound(flags.DEFINE_integer)
        self.choice, self.switch = self._bound(flags.DEFINE_enum), self._bound(flags.DEFINE_bool)
        self.factors = self._bound(functools.partial(flags.DEFINE, _Factors()))

    def settings(self, names: Iterable[str], **defaults: Any) -> None:
        """Defines a flag for each of these fields of `Settings`, under its group's heading."""
        by_type: dict[Any, Callable[..., None]] = {
            str: self.text,
            int: self.count,
            float: self.number,
            bool: self.switch,
            tuple: self.factors,
        }
        wanted, title = set(names), self.title
        for group in options.GROUPS:
            self.title = str(group.__doc__)
            for field in dataclasses.fields(group):
                if field.name not in wanted:
                    continue
                default = defaults.get(field.name, field.default)
                if choices := field.metadata["choices"]:
                    self.choice(field.name, default, list(choices), field.metadata["help"])
                else:
                    kind, *_ = typing.get_args(field.type) or [field.type]  # what it is when it is not None
                    by_type[typing.get_origin(kind) or kind](field.name, default, field.metadata["help"])
        self.title = title

    def _bound(self, define: Callable[..., Any]) -> Callable[..., None]:
        def bound(name: str, *arguments: Any) -> None:
            define(name, *arguments, flag_values=self.values)
            self.titles[name] = self.title

        return bound


def define_json(define: Definer) -> None:
    define.switch("json", False, "Print only the result, as JSON.")


def define_run_flags(define: Definer) -> None:
    define.title = "The run"
    define.count("seed", None, "Makes the run repeatable, and voids the guarantee against whoever knows it.")
    define.text("out", None, "A new folder for the results. Default: one under runs/.")
    define_json(define)
    define.title = "Devices"
    define_device_flags(define)


def settings_from(values: flags.FlagValues) -> "Settings":
    from jaxdp.training.settings import Settings  # which imports JAX

    return from_flags(Settings, values)


def from_flags(kind: type[Fields], values: flags.FlagValues) -> Fields:
    """A dataclass with the values of the flags that share its fields' names."""
    return kind(**{field.name: values[field.name].value for field in dataclasses.fields(kind) if field.name in values})


def new_folder(values: flags.FlagValues) -> Path:
    """The unused folder that the run will fill. `--out` is set to it."""
    from jaxdp.reports.folders import check_unused, finish_publishing, is_publishing

    values["out"].value = os.path.expanduser(values.out or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    if is_publishing(Path(values.out)):
        finish_publishing(Path(values.out))
    check_unused(Path(values.out))
    return Path(values.out)
