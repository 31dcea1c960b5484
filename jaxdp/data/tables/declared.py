"""What the user has declared of a table, and the schema that its exact cells add to that."""

import dataclasses
import re
from typing import Any

import numpy as np

from jaxdp.data.classes import declared_classes
from jaxdp.data.identity import fold
from jaxdp.data.options import DataOptions
from jaxdp.data.tables.cells import CELL_KINDS, Column, kind_of_column
from jaxdp.data.tables.groups import with_rest
from jaxdp.data.tables.labels import describe_label
from jaxdp.data.tables.schema import Field, Schema
from jaxdp.data.tables.sheet import Sheet
from jaxdp.data.tables.texts import text_places
from jaxdp.errors import InputError
from jaxdp.tasks.registry import TASKS

_PLACE = re.compile(r"(?!19\d\d$|20\d\d$)-?\d+")  # a year is more likely a name


@dataclasses.dataclass(frozen=True)
class Declared:
    label: int
    owner: int | None
    fields: dict[int, Field]  # by place. A label that has only its kind still lacks its classes.
    group: int | None = None

    @property
    def groups(self) -> tuple[str, ...] | None:
        """The groups' names, if a schema lists them."""
        field = None if self.group is None else self.fields.get(self.group)
        return with_rest(field.values) if field and field.values else None

    @classmethod
    def of(
        cls, sheet: Sheet, options: DataOptions, users: str | None, listed: list[Field]
    ) -> "Declared":
        owner = None if users is None else sheet.find(f"--users={users}", users)
        label = sheet.find(
            f"--label={options.label}", "-1" if options.label is None else options.label
        )
        if label == owner:
            raise InputError(
                f"Column '{sheet.titles[label]}' is both the user and the label. "
                "Give --label=NAME of another."
            )
        group = None
        if options.group is not None:
            group = sheet.find(f"--group={options.group}", options.group)
            if group in (label, owner):
                raise InputError(
                    f"--group={options.group} is also the label or the user. Name another column."
                )
        fields = {
            sheet.find(f"'{field.name}' in --schema={options.schema}", field.name): field
            for field in listed
        }
        texts = text_places(sheet, options)
        if {label, owner} & {*texts}:
            raise InputError(
                f"--text={options.text} is also the label or the user. Name another column."
            )
        for place in range(len(sheet.columns)) if texts else ():
            if place != label:
                fields[place] = Field("", "text" if place in texts else "ignore")
        if owner is not None:
            fields[owner] = Field("", "ignore")
        is_ordered = sheet.layout != "objects"
        # Pandas's row numbers.
        if label != 0 and is_ordered and sheet.names and sheet.names[0] in ("", "Unnamed: 0"):
            fields.setdefault(0, Field("", "ignore"))
        if target := _target(sheet.titles[label], fields.get(label), options):
            fields[label] = target
        return cls(
            label,
            owner,
            {n: dataclasses.replace(field, name=sheet.titles[n]) for n, field in fields.items()},
            group,
        )


def names_among(*given: str | None) -> list[str]:
    """Those that name a column, and do not number it."""
    return [name for name in given if name and not _PLACE.fullmatch(name.strip())]


def _column_kind(task: str) -> str:
    label_kind = TASKS[task].label_kind
    if label_kind == "tokens":
        raise InputError(
            f"--task={task} is for text, and a table has one label in each row. Drop it."
        )
    return "category" if label_kind == "class" else "number"


def _target(name: str, given: Field | None, options: DataOptions) -> Field | None:
    kind = _column_kind(options.task) if options.task else None
    if options.classes is not None:
        if kind == "number" or (given and given != Field(given.name, "category")):
            raise InputError(
                f"--classes={options.classes} clashes with --task, or with the schema's '{name}'. "
                "Drop one."
            )
        return Field(name, "category", values=declared_classes(options.classes))
    if given and given.values and len({*map(fold, given.values)}) < len(given.values):
        raise InputError(
            f"The schema's classes for '{name}' differ only in letter case or spaces, which labels "
            "ignore. Rename them in the data."
        )
    if given and given.kind not in ([kind] if kind else ["number", "category"]):
        raise InputError(
            f"The schema makes the label '{name}' a {given.kind}, which does not suit the task. "
            "Change it."
        )
    return given or (Field(name, kind) if kind else None)


def exact_schema(sheet: Sheet, declared: Declared, encoding: int) -> Schema:
    def describe(index: int, name: str) -> Field:
        field = declared.fields.get(index)
        if index == declared.label:
            return describe_label(sheet, index, field)
        return field or Field(name, exact_kind(sheet.columns[index], encoding))

    fields = tuple(describe(index, name) for index, name in enumerate(sheet.titles))
    dates = [place for place, field in enumerate(fields) if field.kind == "date"]
    has_header, has_commas = sheet.names is not None, "comma" in sheet.marks
    return Schema(fields, declared.label, has_header, has_commas, encoding, sheet.order_of(dates))


def exact_kind(column: Column, encoding: int) -> str:
    return kind_of_column(count_kinds(column, encoding, slice(None)))


def count_kinds(column: Column, encoding: int, rows: Any) -> np.ndarray:
    """How many of those rows have each of the encoding's kinds of cell."""
    kinds = column.kinds(encoding)[column.codes[rows]]
    return np.bincount(kinds[kinds >= 0], minlength=3 if encoding == 1 else len(CELL_KINDS))


def draft(schema: Schema) -> dict[str, Any]:
    """As `--schema` reads it."""
    return {
        field.name: list(field.bounds or field.values or ()) or field.kind
        for field in schema.fields
    }
