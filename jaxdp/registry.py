"""Finds a task, a mechanism or a model by the name that a flag gives it."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import TypeVar

from jaxdp.errors import InputError, spelt

Entry = TypeVar("Entry")


class Registry(Mapping[str, Entry]):
    """Maps names to objects that are imported on first use, so that `--help` imports none.

    Args:
        setting: the setting that takes these names, for error messages.
        places: for each name, where its object is, as "module:attribute".
    """

    def __init__(self, setting: str, places: Mapping[str, str]) -> None:
        self.setting, self.places = setting, dict(places)

    def __getitem__(self, name: str) -> Entry:
        if name not in self.places:
            raise InputError(
                f"{spelt(self.setting)}={name} is unknown. Use one of: {', '.join(self)}."
            )
        return pkgutil.resolve_name(self.places[name])

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)
