"""Defines a command's flags, by hand or from the fields of its settings."""

import functools
from collections.abc import Callable, Container
from typing import Any

from absl import flags

from jaxdp.options import defaults_of, fields_by_flag, type_of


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
        self.text = self._bound(flags.DEFINE_string)
        self.texts = self._bound(flags.DEFINE_multi_string)
        self.number, self.count = self._bound(flags.DEFINE_float), self._bound(flags.DEFINE_integer)
        self.choice, self.switch = self._bound(flags.DEFINE_enum), self._bound(flags.DEFINE_bool)
        self.factors = self._bound(functools.partial(flags.DEFINE, _Factors()))

    def groups(self, *groups: Any, only: Container[str] | None = None, **defaults: Any) -> None:
        """Defines a flag for each option of these dataclasses.

        A docstring's first line is their heading.
        """
        by_type = {
            str: self.text,
            int: self.count,
            float: self.number,
            bool: self.switch,
            tuple: self.factors,
        }
        for group in groups:
            self.title = group.__doc__.splitlines()[0]
            for flag, field in fields_by_flag(group).items():
                if not field.metadata or (only is not None and flag not in only):
                    continue
                default = (defaults_of(group) | defaults)[flag]
                if choices := field.metadata["choices"]:
                    self.choice(flag, default, list(choices), field.metadata["help"])
                else:
                    by_type[type_of(field)](flag, default, field.metadata["help"])

    def _bound(self, define: Callable[..., Any]) -> Callable[..., None]:
        def bound(name: str, *arguments: Any) -> None:
            define(name, *arguments, flag_values=self.values)
            self.titles[name] = self.title

        return bound
