"""A table's label column: a set of classes, or a number to predict."""

import numpy as np

from jaxdp.data.classes import OTHER, in_order
from jaxdp.data.tables.cells import BLANKS, Column, key_of
from jaxdp.data.tables.schema import Field
from jaxdp.data.tables.sheet import Sheet
from jaxdp.errors import InputError

MOST_CLASSES, FEW_CLASSES, _LEAST_ROWS_PER_CLASS = 1000, 20, 5


def describe_label(sheet: Sheet, index: int, given: Field | None) -> Field:
    """From the exact cells."""
    if given and (given.values or given.bounds):
        return given
    if (given.kind if given else _usual_kind(sheet, index)) == "number":
        return Field(sheet.titles[index], "number")
    return Field(sheet.titles[index], "category", values=_classes(sheet, index))


def read_labels(sheet: Sheet, index: int, field: Field, is_open: bool = False) -> np.ndarray:
    """If the classes are open, a label outside them is "other", or else blank."""
    column, fix = sheet.columns[index], "Fill it in, or remove the row."
    if field.kind == "number":
        sheet.refuse(index, column.is_missing, f"so the row has no label. {fix}")
        values, huge = sheet.numbers(index), np.zeros(len(column.cells), bool)
        huge[column.codes] = np.abs(values) > 1e12
        sheet.refuse(index, huge, "which is past 1e12. Correct it, or use a larger unit.")
        return values.astype(np.float32)
    numbers = {key_of(value): n for n, value in enumerate(field.values or ())}
    keys = [*map(key_of, column.cells.to_pylist())]
    labels = np.array([numbers.get(key, -1) for key in keys], np.int32)
    sheet.refuse(index, (labels < 0) & np.isin(keys, BLANKS), f"so the row has no label. {fix}")
    if is_open:
        return np.where(labels < 0, numbers.get(OTHER, -1), labels)[column.codes]
    known = ", ".join((field.values or ())[:8])[:200]
    sheet.refuse(
        index,
        labels < 0,
        f"and the classes are {known}. Correct it, or list them all with --classes or a schema.",
    )
    return labels[column.codes]


def are_classes(seen: np.ndarray, rows: int) -> bool:
    """Whole numbers are classes if they are few, or if they count up from 0 or 1 with rows to
    spare.
    """
    counts_up = (
        len(seen) and seen[0] in (0, 1) and seen[-1] - seen[0] + 1 == len(seen) <= MOST_CLASSES
    )
    are_few = len(seen) <= min(FEW_CLASSES, rows / 2) or (
        counts_up and len(seen) * _LEAST_ROWS_PER_CLASS <= rows
    )
    return bool(are_few and (seen % 1 == 0).all())


def spellings_of(column: Column) -> list[str]:
    """Each distinct cell as the name of a class."""
    cells = (" ".join(cell.split()) for cell in column.cells.to_pylist())
    return [
        key_of(cell) if is_number else cell
        for cell, is_number in zip(cells, column.is_number, strict=True)
    ]


def _usual_kind(sheet: Sheet, index: int) -> str:
    column = sheet.columns[index]
    if column.share(column.is_number) < 1 and (
        column.share(column.is_number) < 0.8 or len(column.cells) <= FEW_CLASSES
    ):
        return "category"
    values = sheet.numbers(index)
    return (
        "category" if are_classes(np.unique(values[np.isfinite(values)]), len(values)) else "number"
    )


def _classes(sheet: Sheet, index: int) -> tuple[str, ...]:
    """In order, each in its commonest spelling."""
    column, spellings = sheet.columns[index], dict[str, str]()
    names = spellings_of(column)
    for code in np.argsort(-np.bincount(column.codes), kind="stable")[: 10 * MOST_CLASSES]:
        spellings.setdefault(key_of(names[code]), names[code])
    keys = in_order(spellings.keys() - set(BLANKS))
    if not 2 <= len(keys) <= min(MOST_CLASSES, max(2, len(column.codes) / 2)):
        raise InputError(
            f"{sheet.path} has "
            f"{'one label or none' if len(keys) < 2 else 'too many labels'} in column "
            f"'{sheet.titles[index]}'. "
            "Name another with --label=NAME, or list the classes with --schema=FILE."
        )
    return tuple(spellings[key] for key in keys)
