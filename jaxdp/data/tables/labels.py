"""A table's label column: a set of classes, or a number to predict."""

import re

import numpy as np

from jaxdp.data.tables.cells import BLANKS, key_of
from jaxdp.data.tables.schema import Field
from jaxdp.data.tables.sheet import Sheet
from jaxdp.errors import InputError

_MOST_CLASSES, _FEW_CLASSES, _LEAST_ROWS_PER_CLASS = 1000, 20, 5


def describe_label(sheet: Sheet, index: int, given: Field | None, task: str | None) -> Field:
    name, kind = sheet.titles[index], {"regression": "number", "classification": "category", None: None}[task]
    if given and given.kind not in ([kind] if kind else ["number", "category"]):
        raise InputError(
            f"The schema makes the label '{name}' a {given.kind}, which does not suit the task. Change it."
        )
    if given and (given.values or given.bounds):
        return given
    if (given.kind if given else kind or _usual_kind(sheet, index)) == "number":
        return Field(name, "number")
    return Field(name, "category", values=_classes(sheet, index))


def read_labels(sheet: Sheet, index: int, field: Field) -> np.ndarray:
    column, fix = sheet.columns[index], "Fill it in, or remove the row."
    if field.kind == "number":
        sheet.refuse(index, column.is_missing, f"so the row has no label. {fix}")
        values, huge = sheet.numbers(index), np.zeros(len(column.cells), bool)
        huge[column.codes] = np.abs(values) > 1e12
        sheet.refuse(index, huge, "which is past 1e12. Correct it, or use a larger unit.")
        return values.astype(np.float32)
    numbers, keys = (
        {key_of(value): n for n, value in enumerate(field.values or ())},
        [*map(key_of, column.cells.to_pylist())],
    )
    labels = np.array([numbers.get(key, -1) for key in keys], np.int32)
    sheet.refuse(index, (labels < 0) & np.isin(keys, BLANKS), f"so the row has no label. {fix}")
    known = ", ".join((field.values or ())[:8])[:200]
    sheet.refuse(index, labels < 0, f"and the classes are {known}. Correct it, or list them all with schema=FILE.")
    return labels[column.codes]


def _usual_kind(sheet: Sheet, index: int) -> str:
    """Whole numbers are classes if they are few, or if they count up from 0 or 1 with rows to spare."""
    column = sheet.columns[index]
    if column.share(column.is_number) < 1 and (
        column.share(column.is_number) < 0.8 or len(column.cells) <= _FEW_CLASSES
    ):
        return "category"
    values = sheet.numbers(index)
    seen = np.unique(values[np.isfinite(values)])
    counts_up = len(seen) and seen[0] in (0, 1) and seen[-1] - seen[0] + 1 == len(seen) <= _MOST_CLASSES
    are_few = len(seen) <= min(_FEW_CLASSES, len(values) / 2) or (
        counts_up and len(seen) * _LEAST_ROWS_PER_CLASS <= len(values)
    )
    return "category" if are_few and (seen % 1 == 0).all() else "number"


def _classes(sheet: Sheet, index: int) -> tuple[str, ...]:
    """In order, each in its commonest spelling."""
    column, spellings = sheet.columns[index], dict[str, str]()
    for code in np.argsort(-np.bincount(column.codes), kind="stable")[: 10 * _MOST_CLASSES]:
        cell = " ".join(column.cells[code].as_py().split())
        spellings.setdefault(key_of(cell), key_of(cell) if column.is_number[code] else cell)
    keys = sorted(
        spellings.keys() - set(BLANKS),
        key=lambda key: (0, int(key), "") if re.fullmatch(r"-?\d{1,18}", key) else (1, 0, key),
    )
    if not 2 <= len(keys) <= min(_MOST_CLASSES, max(2, len(column.codes) / 2)):
        raise InputError(
            f"{sheet.path} has {'one label or none' if len(keys) < 2 else 'too many labels'} in column "
            f"'{sheet.titles[index]}'. Name another with label=NAME, or list the classes with schema=FILE."
        )
    return tuple(spellings[key] for key in keys)
