"""What the owner of a table is told of how it was read. None of it has noise."""

import re

import numpy as np

from jaxdp.data.classes import note_on_rare
from jaxdp.data.identity import fold, names_a_person, note_on_users
from jaxdp.data.options import DataOptions
from jaxdp.data.scales import standardised
from jaxdp.data.tables import digests
from jaxdp.data.tables.cells import Column, key_of
from jaxdp.data.tables.schema import Field, Schema
from jaxdp.data.tables.sheet import Sheet


def note_on_rare_labels(sheet: Sheet, schema: Schema) -> tuple[str, ...]:
    if not schema.target.values:
        return ()
    column, known = sheet.columns[schema.label], {*map(key_of, schema.target.values)}
    is_rare = np.array([key_of(cell) not in known for cell in column.cells.to_pylist()])
    return note_on_rare(
        int(is_rare[column.codes].sum()),
        schema.target.values,
        "If those labels are public, list all with --classes.",
    )


def notes_on_columns(
    sheet: Sheet, schema: Schema, lacks_users: bool, options: DataOptions
) -> list[str]:
    kinds, target = [field.kind for field in schema.fields], schema.target
    task = f"{len(target.values):,} classes" if target.values else "a number to predict"
    header = "a header" if sheet.names else "no header"
    categories = sum(field.kind == "category" for field in schema.inputs)
    notes = [
        f"{sheet.path}: {len(sheet.lines):,} rows and {header}. "
        f"The label is column '{target.name}': {task}. "
        f"Inputs: {len(schema.inputs):,}, with categories in {categories:,}."
    ]
    if options.label is None:
        notes.append("That is the last column. To predict another, give --label=NAME.")
    for name, title in zip(sheet.names or (), sheet.titles, strict=False):
        if name and name != title:
            notes.append(f"Two columns are named '{name}', so the later one is called '{title}'.")
            if fold(name) == fold(target.name):
                notes.append(
                    f"If '{title}' is a copy of the label, remove it, or the model cheats."
                )
    for place, (field, column) in enumerate(zip(schema.fields, sheet.columns, strict=True)):
        if lacks_users and field is not target and names_a_person(field.name):
            notes += note_on_users(
                field.name, digests.of_cells(column)[~column.is_missing[column.codes]]
            )
        if (
            field.kind == "category"
            and not field.values
            and 0.3 < column.share(column.is_number) < 1
        ):
            word = column.at(column.first_row(~column.is_number & ~column.is_missing))[:40]
            notes.append(
                f"Column '{field.name}' is read as categories, and not numbers, since "
                f"it holds '{word}'."
            )
        if field.kind != "ignore" and column.is_missing.all():
            notes.append(
                f"Column '{field.name}' has no values. If it has formulas, calculate them and save."
            )
        if field.kind == "category" and not field.values and field is not target:
            notes += _note_on_merged(field.name, column)
        if field.kind == "number" or field is target:
            notes += _note_on_codes(field.name, column)
        if field.kind == "number" and field.scale:
            notes += _note_on_crowding(field, sheet.numbers(place))
        if field.kind == "category" and len(column.cells) > max(len(column.codes) / 2, 64):
            notes.append(
                f"Column '{field.name}' seldom repeats a value, so it adds only noise. "
                "--schema can ignore it."
            )
    if ignored := [
        name
        for name, kind in zip(sheet.titles, kinds, strict=True)
        if kind == "ignore" and not options.text
    ]:
        notes.append(
            f"Not given to the model: column {', '.join(ignored)}. "
            "Identifiers are left out, unless --schema gives them a type. "
            "Measurements such as '71 kg' look like identifiers, so write them as plain numbers."
        )
    return notes


def _note_on_crowding(field: Field, values: np.ndarray) -> list[str]:
    """One value that fills most of a column sets its scale, and can crowd all others together."""
    assert field.scale
    known = values[np.isfinite(values)]
    usual = np.median(known) if len(known) else 0
    others = known[known != usual]
    if not 0 < len(others) < len(known) / 2:
        return []
    low, high = standardised(np.quantile(others, [0.1, 0.9]), field.scale)
    if not 0 < high - low < 0.1:
        return []
    return [
        f"Most of column '{field.name}' is {usual:g}, and its other values look alike beside that. "
        "If it means missing, leave those cells blank, or give bounds with --schema."
    ]


def _note_on_merged(name: str, column: Column) -> list[str]:
    """Spellings that are read as one, and that may be several categories."""
    spellings: dict[str, set[str]] = {}
    for cell in column.cells[:10_000].to_pylist():
        key = "" if fold(cell) in ("na", "none") else fold(cell)
        spellings.setdefault(key, set()).add(cell.strip())
    merged = next((sorted(cells) for cells in spellings.values() if len(cells) > 1), None)
    if merged is None:
        return []
    shown = ", ".join(repr(cell[:40]) for cell in merged[:4])
    return [f"In column '{name}', {shown} are read as one. If they differ, list all in --schema."]


def _note_on_codes(name: str, column: Column) -> list[str]:
    """250 and 250.00 are one number, and two diagnoses."""
    cells = {cell.strip() for cell in column.cells[:10_000].to_pylist()}
    padded = (cell for cell in sorted(cells) if re.fullmatch(r"\d{1,18}\.0+|0\d{1,18}", cell))
    for cell in padded:
        if (plain := str(int(cell.partition(".")[0]))) in cells:
            return [
                f"In column '{name}', '{plain}' and '{cell}' are read as one. If they are codes "
                "that differ, make an input a category with --schema, or rename a class."
            ]
    return []
