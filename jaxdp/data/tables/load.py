"""From a table to a data set, and from another table to rows that are read the same way."""

import dataclasses
import os
import re
from pathlib import Path

import numpy as np

from jaxdp.data.dataset import Dataset, Split, Table
from jaxdp.data.form import Form
from jaxdp.data.identity import digests, fold, hold_out, names_a_person, note_on_users
from jaxdp.data.tables.cells import Column, key_of
from jaxdp.data.tables.encoding import encode, ruler_lengths
from jaxdp.data.tables.labels import describe_label, read_labels
from jaxdp.data.tables.schema import Field, Schema, read_fields
from jaxdp.data.tables.sheet import Sheet
from jaxdp.data.tables.sources import read_sheet
from jaxdp.errors import InputError

_MOSTLY = 0.8  # of a column's values make its type, and the rest are then errors
_PLACE = re.compile(r"(?!19\d\d$|20\d\d$)-?\d+")  # a year is more likely a name
_ODD = np.uint64(0xD6E8FEB86659FD93)


def load_table(path: Path, test_path: Path | None, form: Form, users: str | None) -> Dataset:
    """Without a test file, about a fifth of the rows or users is held out."""
    named = [name for name in (form.label, users) if name and not _PLACE.fullmatch(name.strip())]
    sheet = read_sheet(path, form, named)
    owner = None if users is None else sheet.find(f"users={users}", users)
    schema = _describe(sheet, form, owner)
    places = [schema.fields.index(field) for field in schema.inputs]
    train = Split(encode(sheet, places, schema), read_labels(sheet, schema.label, schema.target))
    owners = None if owner is None else _owners(sheet, owner)
    shown = [sheet.columns[place] for place in places]
    dataset = Dataset(
        train,
        train,
        len(schema.target.values or [0]),
        users=None if owners is None else np.unique(owners, return_inverse=True)[1],
        classes=schema.target.values,
        table=Table(schema, ruler_lengths(schema), lambda row: [column.at(row) for column in shown]),
        form=form,
        notes=(*sheet.notes, *_notes(sheet, schema, owner is None)),
        contents=_contents(sheet, schema, train),
    )
    test_path = test_path if form.test_data is None else Path(os.path.expanduser(form.test_data))
    if test_path is None:
        together = owners is not None or form.drop_duplicates
        return dataset.holding_out(hold_out(str(path), dataset.digests() if owners is None else owners, together))
    inputs, labels, notes = read_like(test_path, schema, dataclasses.replace(form, header=None))
    if labels is None:
        raise InputError(f"{test_path} has no column '{schema.target.name}'. Give test rows with their labels.")
    if np.array_equal(inputs, train.inputs):
        raise InputError(f"{test_path} holds the training rows, and evaluation has no noise. Give other rows.")
    return dataclasses.replace(dataset, held_out=Split(inputs, labels), notes=dataset.notes + notes)


def read_like(
    path: Path, schema: Schema, form: Form, labelled: bool = True
) -> tuple[np.ndarray, np.ndarray | None, tuple[str, ...]]:
    """The inputs, any labels, and notes. Columns are matched by name, or without a header by place."""
    names = [field.name for field in schema.fields]
    is_named = names != list(map(str, range(len(names))))
    form = form if schema.has_header or form.header else dataclasses.replace(form, header=False)
    sheet = read_sheet(path, form, [field.name for field in schema.inputs] * is_named)
    sheet = dataclasses.replace(sheet, usually_points=sheet.usually_points and not schema.has_decimal_commas)
    titles = sheet.titles
    if sheet.names is None or not is_named:
        titles = names if len(titles) == len(names) else names[: schema.label] + names[schema.label + 1 :]
        if len(titles) != len(sheet.columns):
            raise InputError(
                f"{path} has {len(sheet.columns)} columns, and the training data had {len(names)}. "
                "Give the same ones, with or without the label."
            )
    places = {fold(title): place for place, title in enumerate(titles)}
    if lacking := [field.name for field in schema.inputs if fold(field.name) not in places]:
        raise InputError(f"{path} has no column '{lacking[0]}', which the training data had. Add it, or rename one.")
    label = places.get(fold(schema.target.name)) if labelled else None
    inputs = encode(sheet, [places[fold(field.name)] for field in schema.inputs], schema)
    return inputs, None if label is None else read_labels(sheet, label, schema.target), sheet.notes


def _describe(sheet: Sheet, form: Form, owner: int | None) -> Schema:
    label = sheet.find(f"label={form.label}", "-1" if form.label is None else form.label)
    if label == owner:
        raise InputError(f"Column '{sheet.titles[label]}' is both the user and the label. Give label=NAME of another.")
    listed = read_fields(form.schema) if form.schema is not None else []
    given = {sheet.find(f"'{field.name}' in schema={form.schema}", field.name): field for field in listed}

    def describe(index: int, name: str) -> Field:
        field = given.get(index) and dataclasses.replace(given[index], name=name)
        if index == label:
            return describe_label(sheet, index, field, form.task)
        is_row_number = index == 0 and sheet.names is not None and sheet.names[0] in ("", "Unnamed: 0")
        if index == owner or (is_row_number and not field):
            return Field(name, "ignore")
        return field or Field(name, _kind(sheet.columns[index]))

    fields = tuple(describe(index, name) for index, name in enumerate(sheet.titles))
    return Schema(fields, label, sheet.names is not None, "comma" in sheet.marks)


def _kind(column: Column) -> str:
    if column.share(column.is_number) >= _MOSTLY:
        return "number"
    return "date" if column.share(column.is_date) >= _MOSTLY else "category"


def _digests(column: Column) -> np.ndarray:
    return digests(fold(name).encode() for name in column.cells.to_pylist())[column.codes]


def _owners(sheet: Sheet, index: int) -> np.ndarray:
    column = sheet.columns[index]
    sheet.refuse(index, ~column.holds("."), "so the row has no user. Give each row's user.")
    return digests(key_of(name).encode() for name in column.cells.to_pylist())[column.codes]


def _contents(sheet: Sheet, schema: Schema, rows: Split) -> np.ndarray:
    """A digest of each row's values. Its encoding would do, but that rounds numbers and merges categories."""
    total = rows.labels.view(np.uint32).astype(np.uint64)
    for index, field in enumerate(schema.fields):
        if index != schema.label and field.kind != "ignore":
            column = sheet.columns[index]
            if field.kind == "category":
                words = np.where(column.is_missing[column.codes], 0, _digests(column))
            else:
                values = sheet.years(index) if field.kind == "date" else sheet.numbers(index)
                words = np.nan_to_num(values + 0.0, nan=np.pi).view(np.uint64)
            total = _mixed(_mixed(total ^ words))
    return total


def _mixed(words: np.ndarray) -> np.ndarray:
    return (words ^ words >> 32) * _ODD


def _notes(sheet: Sheet, schema: Schema, lacks_users: bool) -> list[str]:
    kinds, target = [field.kind for field in schema.fields], schema.target
    task = f"{len(target.values):,} classes" if target.values else "a number to predict"
    header = "a header" if sheet.names else "no header"
    categories = sum(field.kind == "category" for field in schema.inputs)
    notes = [
        f"{sheet.path}: {len(sheet.lines):,} rows and {header}. The label is column '{target.name}': {task}. "
        f"Of {len(schema.inputs):,} inputs, {categories:,} are categories."
    ]
    for field, column in zip(schema.fields, sheet.columns, strict=True):
        if lacks_users and field is not target and names_a_person(field.name):
            notes += note_on_users(field.name, _digests(column)[~column.is_missing[column.codes]])
        if field.kind == "category" and not field.values and 0.3 < column.share(column.is_number) < 1:
            word = column.at(column.first_row(~column.is_number & ~column.is_missing))[:40]
            notes.append(f"Column '{field.name}' is read as categories, and not numbers, since it holds '{word}'.")
        if field.kind == "category" and len(column.cells) > max(len(column.codes) / 2, 64):
            notes.append(
                f"Column '{field.name}' seldom repeats a value, so it adds only noise. --schema can ignore it."
            )
    if ignored := [name for name, kind in zip(sheet.titles, kinds, strict=True) if kind == "ignore"]:
        notes.append(f"Not given to the model: column {', '.join(ignored)}.")
    return notes
