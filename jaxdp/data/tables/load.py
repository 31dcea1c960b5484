"""From a table to a data set, and from another table to rows that are read the same way."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from jaxdp.data.census import Census
from jaxdp.data.classes import note_on_rare
from jaxdp.data.dataset import Dataset, Split, Table
from jaxdp.data.form import Form
from jaxdp.data.identity import HELD_OUT_SHARE, fold, hold_out, names_a_person, note_on_users, other_users
from jaxdp.data.tables import digests, private
from jaxdp.data.tables.cells import key_of
from jaxdp.data.tables.declared import Declared, exact_schema, names_among
from jaxdp.data.tables.encoding import encode, ruler_lengths
from jaxdp.data.tables.labels import read_labels
from jaxdp.data.tables.schema import Schema, read_fields
from jaxdp.data.tables.sheet import Sheet
from jaxdp.data.tables.sources import read_sheet
from jaxdp.errors import InputError
from jaxdp.tasks import TASKS


def load_table(
    path: Path, test_path: Path | None, form: Form, users: str | None, census: Census | None = None
) -> Dataset:
    """Without a test file, about a fifth of the rows or users is held out."""
    listed = read_fields(form.schema) if form.schema is not None else []
    sheet = read_sheet(path, form, names_among(form.label, users) or names_among(*(field.name for field in listed)))
    test_path = test_path if form.test_data is None else Path(os.path.expanduser(form.test_data))
    test = _read_test(test_path, sheet, form) if test_path else None
    if census:
        sheet, test, schema, declared, units = private.settle(sheet, test, form, users, listed, census)
    else:
        declared = Declared.of(sheet, form, users, listed)
        schema = exact_schema(sheet, declared)
    is_open = census is not None and schema.target != declared.fields.get(schema.label)
    places = [schema.fields.index(field) for field in schema.inputs]
    train = Split(encode(sheet, places, schema), read_labels(sheet, schema.label, schema.target, is_open))
    owners = None if declared.owner is None else digests.owners_of(sheet, declared.owner)
    shown, hides_names = [sheet.columns[n] for n in places], bool(census) and private.hides_names(form, users, listed)
    dataset = Dataset(
        train,
        train,
        len(schema.target.values or [0]),
        users=None if owners is None else np.unique(owners, return_inverse=True)[1],
        classes=schema.target.values,
        table=Table(schema, ruler_lengths(schema), lambda row: [column.at(row) for column in shown], hides_names),
        form=form,
        notes=(*sheet.notes, *_notes(sheet, schema, owners is None), *_note_on_rare(sheet, schema)),
        contents=digests.contents(sheet, schema, train),
        census=census,
        task=TASKS[form.task or ("regression" if schema.target.kind == "number" else "classification")](),
    )
    if test is None and census:
        return dataset.holding_out_share(str(path), HELD_OUT_SHARE, units)
    if test is None:
        together = owners is not None or form.drop_duplicates
        return dataset.holding_out(hold_out(str(path), dataset.digests() if owners is None else owners, together))
    inputs, labels = _encode_like(test, schema, is_open=is_open)
    if labels is None:
        raise InputError(f"{test.path} has no column '{schema.target.name}'. Give test rows with their labels.")
    if np.array_equal(inputs, train.inputs):
        raise InputError(f"{test.path} holds the training rows. Give other rows.")
    dataset = dataclasses.replace(dataset, held_out=Split(inputs, labels), notes=dataset.notes + test.notes)
    owner = test.place_of(sheet, declared.owner) if census and declared.owner is not None else None
    if owner is None or owners is None:
        return dataset
    tested = digests.owners_of(test, owner)
    kept, notes = other_users(test.path, tested, owners)
    held_out = Split(inputs[kept], labels[kept])
    return dataclasses.replace(dataset, held_out=held_out, held_out_users=tested[kept], notes=dataset.notes + notes)


def _read_test(path: Path, train: Sheet, form: Form) -> Sheet:
    """It has a header only if the training file does."""
    form = dataclasses.replace(form, header=None if train.names else False)
    return read_sheet(path, form, _shared_names(train, form))


def _shared_names(train: Sheet, form: Form) -> list[str]:
    """A name that any test file with a header must hold: the label's."""
    name = train.titles[train.find(f"label={form.label}", "-1" if form.label is None else form.label)]
    return names_among(name) if train.names else []


def read_like(path: Path, schema: Schema, form: Form) -> tuple[np.ndarray, tuple[str, ...]]:
    """The inputs of new rows, and notes."""
    form = form if schema.has_header is not False or form.header else dataclasses.replace(form, header=False)
    sheet = read_sheet(path, form, [field.name for field in schema.inputs] * _is_named(schema))
    return _encode_like(sheet, schema, labelled=False)[0], sheet.notes


def _is_named(schema: Schema) -> bool:
    return [field.name for field in schema.fields] != list(map(str, range(len(schema.fields))))


def _encode_like(
    sheet: Sheet, schema: Schema, labelled: bool = True, is_open: bool = False
) -> tuple[np.ndarray, np.ndarray | None]:
    """The inputs, and any labels. Columns are matched by name, or without a header by place."""
    names, titles = [field.name for field in schema.fields], sheet.titles
    if schema.has_decimal_commas:
        notation = sheet.notation and sheet.notation._replace(assumes_points=False)
        sheet = dataclasses.replace(sheet, usually_points=False, notation=notation)
    if sheet.names is None or not _is_named(schema):
        titles = names if len(titles) == len(names) else names[: schema.label] + names[schema.label + 1 :]
        if len(titles) != len(sheet.columns):
            raise InputError(
                f"{sheet.path} has {len(sheet.columns)} columns, and the training data had {len(names)}. "
                "Give the same ones, with or without the label."
            )
    places = {fold(title): place for place, title in enumerate(titles)}
    if lacking := [field.name for field in schema.inputs if fold(field.name) not in places]:
        raise InputError(
            f"{sheet.path} has no column '{lacking[0]}', which the training data had. Add it, or rename one."
        )
    label = places.get(fold(schema.target.name)) if labelled else None
    inputs = encode(sheet, [places[fold(field.name)] for field in schema.inputs], schema)
    return inputs, None if label is None else read_labels(sheet, label, schema.target, is_open)


def _note_on_rare(sheet: Sheet, schema: Schema) -> tuple[str, ...]:
    if not schema.target.values:
        return ()
    column, known = sheet.columns[schema.label], {*map(key_of, schema.target.values)}
    is_rare = np.array([key_of(cell) not in known for cell in column.cells.to_pylist()])
    return note_on_rare(
        int(is_rare[column.codes].sum()), schema.target.values, "If those labels are public, list all with --classes."
    )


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
            notes += note_on_users(field.name, digests.of_cells(column)[~column.is_missing[column.codes]])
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
