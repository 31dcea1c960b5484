"""What the user has declared of a table, and the schema that its exact cells add to that."""

import dataclasses
import re
from typing import Any

from jaxdp.data.classes import declared_classes
from jaxdp.data.form import Form
from jaxdp.data.records import JSON_LINES
from jaxdp.data.tables.cells import Column
from jaxdp.data.tables.labels import describe_label
from jaxdp.data.tables.schema import Field, Schema
from jaxdp.data.tables.sheet import Sheet
from jaxdp.errors import InputError
from jaxdp.tasks import TASKS

_MOSTLY = 0.8  # of a column's values make its type, and the rest are then errors
_PLACE = re.compile(r"(?!19\d\d$|20\d\d$)-?\d+")  # a year is more likely a name


@dataclasses.dataclass(frozen=True)
class Declared:
    label: int
    owner: int | None
    fields: dict[int, Field]  # by place. A label that has only its kind still lacks its classes.

    @classmethod
    def of(cls, sheet: Sheet, form: Form, users: str | None, listed: list[Field]) -> "Declared":
        owner = None if users is None else sheet.find(f"users={users}", users)
        label = sheet.find(f"label={form.label}", "-1" if form.label is None else form.label)
        if label == owner:
            raise InputError(
                f"Column '{sheet.titles[label]}' is both the user and the label. Give label=NAME of another."
            )
        fields = {sheet.find(f"'{field.name}' in schema={form.schema}", field.name): field for field in listed}
        if owner is not None:
            fields[owner] = Field("", "ignore")
        is_ordered = sheet.path.suffix.lower() not in JSON_LINES
        if label != 0 and is_ordered and sheet.names and sheet.names[0] in ("", "Unnamed: 0"):  # pandas's row numbers
            fields.setdefault(0, Field("", "ignore"))
        if target := _target(sheet.titles[label], fields.get(label), form):
            fields[label] = target
        return cls(label, owner, {n: dataclasses.replace(field, name=sheet.titles[n]) for n, field in fields.items()})


def names_among(*given: str | None) -> list[str]:
    """Those that name a column, and do not number it."""
    return [name for name in given if name and not _PLACE.fullmatch(name.strip())]


def _column_kind(task: str) -> str:
    label_kind = TASKS[task].label_kind
    if label_kind == "tokens":
        raise InputError(f"task={task} is for text, and a table has one label in each row. Drop it.")
    return "category" if label_kind == "class" else "number"


def _target(name: str, given: Field | None, form: Form) -> Field | None:
    kind = _column_kind(form.task) if form.task else None
    if form.classes is not None:
        if kind == "number" or (given and given != Field(given.name, "category")):
            raise InputError(f"classes={form.classes} clashes with --task, or with the schema's '{name}'. Drop one.")
        return Field(name, "category", values=declared_classes(form.classes))
    if given and given.kind not in ([kind] if kind else ["number", "category"]):
        raise InputError(
            f"The schema makes the label '{name}' a {given.kind}, which does not suit the task. Change it."
        )
    return given or (Field(name, kind) if kind else None)


def exact_schema(sheet: Sheet, declared: Declared) -> Schema:
    def describe(index: int, name: str) -> Field:
        field = declared.fields.get(index)
        if index == declared.label:
            return describe_label(sheet, index, field)
        return field or Field(name, exact_kind(sheet.columns[index]))

    fields = tuple(describe(index, name) for index, name in enumerate(sheet.titles))
    return Schema(fields, declared.label, sheet.names is not None, "comma" in sheet.marks)


def exact_kind(column: Column) -> str:
    if column.share(column.is_number) >= _MOSTLY:
        return "number"
    return "date" if column.share(column.is_date) >= _MOSTLY else "category"


def draft(schema: Schema) -> dict[str, Any]:
    """As `--schema` reads it."""
    return {field.name: list(field.bounds or field.values or ()) or field.kind for field in schema.fields}
