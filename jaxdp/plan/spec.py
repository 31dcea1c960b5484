"""A plan's settings as plain data, which is its identity in snapshots and in the optimizer's
state.
"""

import dataclasses
import json
import numbers
import zlib
from typing import Any

from jaxdp.plan.design import Design
from jaxdp.transforms.clipping import Clipping


@dataclasses.dataclass(frozen=True)
class Spec:
    """A new field, here or in a part, needs a default that means what plans did before it.

    Never change a default.
    """

    design: Design
    noise_multiplier: float
    max_norm: float
    unit: str
    clipping: Clipping
    noisy_count: bool = False
    epsilon: float | None = None  # of a filter, as is the next
    filter_statistics_share: float | None = None

    def settings(self) -> dict[str, Any]:
        """As JSON holds them.

        Those at their defaults are left out, so that a new one changes no stored plan.
        """
        return _changed_fields(self)

    def checksum(self) -> int:
        return checksum(json.dumps(self.settings(), sort_keys=True))


def checksum(text: str) -> int:
    """It fits an int32."""
    return zlib.crc32(text.encode()) >> 1


def name_of(function: Any) -> str:
    """The same in every process, as a function's address is not."""
    return getattr(function, "__qualname__", "a function")


def _changed_fields(part: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in dataclasses.fields(part):
        value = getattr(part, field.name)
        if dataclasses.is_dataclass(value):
            found |= _changed_fields(value)
        elif value != (
            field.default_factory() if callable(field.default_factory) else field.default
        ):
            found[field.name] = _plain(value)
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if value is None or isinstance(value, str | bool):
        return value
    if callable(value):
        return name_of(value)
    return (
        int(value)
        if isinstance(value, numbers.Integral) or float(value).is_integer()
        else float(value)
    )
