"""What is public about a table: its columns' names and types, its labels, and any bounds that the
user gives.
"""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

from jaxdp.data.identity import fold
from jaxdp.data.scales import Scale
from jaxdp.errors import InputError

KINDS = ("number", "date", "time", "category", "text", "ignore")


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    kind: str
    bounds: tuple[float, float] | None = None
    values: tuple[str, ...] | None = None
    scale: Scale | None = None


@dataclasses.dataclass(frozen=True)
class Schema:
    fields: tuple[Field, ...]  # one for each column of the training file, in its order
    label: int
    has_header: bool | None  # None where that is private, with the names
    has_decimal_commas: bool
    # Runs of formats 1 and 2 have encoding 1, which knows no scales, times, text or identifiers.
    encoding: int
    date_order: str | None = None  # whether the "day" or the "month" was first, if that showed

    @property
    def target(self) -> Field:
        return self.fields[self.label]

    @property
    def inputs(self) -> list[Field]:
        return [
            field
            for index, field in enumerate(self.fields)
            if index != self.label and field.kind != "ignore"
        ]

    def by_position(self) -> "Schema":
        fields = tuple(
            dataclasses.replace(field, name=str(place)) for place, field in enumerate(self.fields)
        )
        return dataclasses.replace(self, fields=fields, has_header=None)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Schema":
        """Undoes `dataclasses.asdict`."""
        fields = []
        for one in content["fields"]:
            entry: Any = {key: tuple(x) if isinstance(x, list) else x for key, x in one.items()}
            scale = entry.get("scale") and Scale(*entry["scale"])
            fields.append(Field(**entry | {"scale": scale}))
        return cls(
            tuple(fields),
            content["label"],
            content["has_header"],
            content["has_decimal_commas"],
            content.get("encoding", 1),
            content.get("date_order"),
        )


def read_fields(source: str) -> list[Field]:
    """The user's schema: a JSON object from some of the columns to a kind, two bounds, or a list of
    categories.
    """
    try:
        content = json.loads(Path(os.path.expanduser(source)).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'--schema={source} is not JSON ({error}). Write it like {{"age": [0, 120]}}.'
        ) from error
    return fields_of(content, f"--schema={source}")


def fields_of(content: Any, source: str) -> list[Field]:
    if not isinstance(content, dict):
        raise InputError(f'{source} is not a JSON object. Write it like {{"age": [0, 120]}}.')
    return [_field(source, str(name), entry) for name, entry in content.items()]


def _field(source: str, name: str, entry: Any) -> Field:
    if isinstance(entry, str) and fold(entry) in KINDS:
        return Field(name, fold(entry))
    if (
        isinstance(entry, list)
        and len(entry) == 2
        and all(type(bound) in (int, float) for bound in entry)
    ):
        if -1e30 < entry[0] < entry[1] < 1e30 and math.isfinite(1 / (entry[1] - entry[0])):
            return Field(name, "number", bounds=(float(entry[0]), float(entry[1])))
    elif (
        isinstance(entry, list)
        and all(isinstance(x, str) for x in entry)
        and 0 < len({value.strip() for value in entry}) == len(entry)
    ):
        return Field(name, "category", values=tuple(entry))
    raise InputError(
        f"{source} has an unclear entry for '{name}'. "
        f"Use {', '.join(KINDS)}, [LOW, HIGH], or a list of distinct categories in quotes."
    )
