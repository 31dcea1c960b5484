"""From a table to a data set, and from another table to rows that are read the same way."""

import dataclasses
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxdp.data.census import Census
from jaxdp.data.dataset import Dataset, Groups, Split, Table, Text
from jaxdp.data.identity import (
    HELD_OUT_SHARE,
    fold,
    hold_out,
    other_users,
)
from jaxdp.data.options import DataOptions
from jaxdp.data.tables import digests, fitting, private
from jaxdp.data.tables.declared import Declared, exact_schema, names_among
from jaxdp.data.tables.encoding import encode, inputs_of
from jaxdp.data.tables.groups import find_groups, groups_of_rows
from jaxdp.data.tables.labels import read_labels
from jaxdp.data.tables.notes import note_on_rare_labels, notes_on_columns
from jaxdp.data.tables.schema import Field, Schema, read_fields
from jaxdp.data.tables.sheet import Notation, Sheet
from jaxdp.data.tables.sources import read_sheet
from jaxdp.data.tables.texts import Reader, text_places, tokens_of
from jaxdp.errors import InputError
from jaxdp.tasks.registry import TASKS


class Whole(NamedTuple):
    """A table's rows before any are held out, and what reading its test file needs."""

    dataset: Dataset
    sheet: Sheet
    test: Sheet | None
    declared: Declared
    units: np.ndarray | None  # under a census
    is_open: bool  # whether the classes were found, and not declared


def load_table(
    path: Path,
    test_path: Path | None,
    options: DataOptions,
    users: str | None,
    census: Census | None = None,
    reader: Reader | None = None,
) -> Dataset:
    """Without a test file, about a fifth of the rows or users is held out.

    With a `reader`, the inputs are its tokens of the columns of text.
    """
    if options.group is not None and options.drop_duplicates:
        raise InputError(
            "Copies of a row could be in several groups. Drop --group or --drop_duplicates."
        )
    listed = read_fields(options.schema) if options.schema is not None else []
    names = names_among(options.label, users, options.group, *options.text_columns)
    sheet = read_sheet(path, options, names or names_among(*(field.name for field in listed)))
    test_path = (
        test_path if options.test_data is None else Path(os.path.expanduser(options.test_data))
    )
    test = _read_test(test_path, sheet, options) if test_path else None
    whole = whole_table(sheet, test, options, users, listed, census)
    if reader is None:
        return _split(whole, None)
    dataset = _split(_with_tokens(whole, reader), reader)
    return dataclasses.replace(dataset, table=None, label_scale=dataset.known_scale)


def _split(whole: Whole, reader: Reader | None) -> Dataset:
    dataset, owner, source = whole.dataset, whole.declared.owner, str(whole.sheet.path)
    if whole.test:
        return _with_test_rows(whole, whole.test, reader)
    if dataset.census:
        return dataset.holding_out_share(source, HELD_OUT_SHARE, whole.units)
    owners = dataset.digests() if owner is None else digests.owners_of(whole.sheet, owner)
    return dataset.holding_out(
        hold_out(source, owners, owner is not None or dataset.options.drop_duplicates)
    )


def _with_tokens(whole: Whole, reader: Reader) -> Whole:
    dataset, options = whole.dataset, whole.dataset.options
    tokens, is_cut = tokens_of(whole.sheet, text_places(whole.sheet, options), reader, options)
    rows = Split(tokens, dataset.train.labels)
    return whole._replace(
        dataset=dataclasses.replace(
            dataset,
            train=rows,
            held_out=rows,
            text=Text(reader.decode, is_cut),
            options=dataclasses.replace(options, max_length=tokens.shape[1]),
        )
    )


def whole_table(
    sheet: Sheet,
    test: Sheet | None,
    options: DataOptions,
    users: str | None,
    listed: list[Field],
    census: Census | None,
) -> Whole:
    if census:
        sheet, test, schema, declared, units, names = private.settle(
            sheet, test, options, users, listed, census
        )
    else:
        declared, units = Declared.of(sheet, options, users, listed), None
        schema, names = exact_schema(sheet, declared, options.encoding), declared.groups
        if options.encoding > 1:
            schema = fitting.without_named_identifiers(schema, declared.fields)
            schema = fitting.fitted_exactly(sheet, schema, declared.fields)
        if declared.group is not None and names is None:
            names = find_groups(sheet, declared.group, np.arange(len(sheet.lines)), None)
    groups = None
    if declared.group is not None and names:
        numbers = groups_of_rows(sheet, declared.group, names)
        groups = Groups(names, numbers, numbers)
    is_open = census is not None and schema.target != declared.fields.get(schema.label)
    places = [schema.fields.index(field) for field in schema.inputs]
    train = Split(
        encode(sheet, places, schema), read_labels(sheet, schema.label, schema.target, is_open)
    )
    owners = None if declared.owner is None else digests.owners_of(sheet, declared.owner)
    shown = [sheet.columns[n] for n in places]
    hides_names = bool(census) and private.hides_names(options, users, listed)
    lengths, heights = zip(*inputs_of(schema), strict=True)
    dataset = Dataset(
        train,
        train,
        len(schema.target.values or [0]),
        users=None if owners is None else np.unique(owners, return_inverse=True)[1],
        classes=schema.target.values,
        table=Table(
            schema,
            lengths,
            heights,
            lambda row: [column.at(row) for column in shown],
            hides_names,
        ),
        options=options,
        notes=(
            *sheet.notes,
            *notes_on_columns(sheet, schema, owners is None, options),
            *note_on_rare_labels(sheet, schema),
        ),
        contents=digests.contents(sheet, schema, train),
        census=census,
        task=TASKS[
            options.task or ("regression" if schema.target.kind == "number" else "classification")
        ](),
        groups=groups,
    )
    return Whole(dataset, sheet, test, declared, units, is_open)


def _with_test_rows(whole: Whole, test: Sheet, reader: Reader | None) -> Dataset:
    dataset, sheet, declared = whole.dataset, whole.sheet, whole.declared
    assert dataset.table
    schema = dataset.table.schema
    inputs, labels = _encode_like(test, schema, is_open=whole.is_open)
    if reader:
        places = [test.place_of(sheet, n) for n in text_places(sheet, dataset.options)]
        if None in places:
            raise InputError(f"{test.path} lacks the training file's columns. Give the same ones.")
        inputs = tokens_of(test, [n or 0 for n in places], reader, dataset.options)[0]
    if labels is None:
        raise InputError(
            f"{test.path} has no column '{schema.target.name}'. Give test rows with their labels."
        )
    if np.array_equal(inputs, dataset.train.inputs):
        raise InputError(f"{test.path} holds the training rows. Give other rows.")
    kept, users, notes = np.arange(len(labels)), None, tuple[str, ...]()
    if dataset.census and declared.owner is not None:
        owner = test.place_of(sheet, declared.owner)
        if owner is not None:
            tested = digests.owners_of(test, owner)
            trained = digests.owners_of(sheet, declared.owner)
            kept, notes = other_users(test.path, tested, trained)
            users = tested[kept]
    groups = dataset.groups
    if groups and declared.group is not None:
        if (place := test.place_of(sheet, declared.group)) is None:
            raise InputError(
                f"{test.path} has no column '{sheet.titles[declared.group]}'. "
                "Add it, or drop --group."
            )
        groups = groups._replace(held_out=groups_of_rows(test, place, groups.names)[kept])
    return dataclasses.replace(
        dataset,
        held_out=Split(inputs[kept], labels[kept]),
        held_out_users=users,
        groups=groups,
        notes=dataset.notes + test.notes + notes,
    )


def _read_test(path: Path, train: Sheet, options: DataOptions) -> Sheet:
    """It has a header only if the training file does."""
    options = dataclasses.replace(options, header=None if train.names else False)
    return read_sheet(path, options, _shared_names(train, options))


def _shared_names(train: Sheet, options: DataOptions) -> list[str]:
    """A name that any test file with a header must hold: the label's."""
    name = train.titles[
        train.find(f"--label={options.label}", "-1" if options.label is None else options.label)
    ]
    return names_among(name) if train.names else []


def read_like(
    path: Path, schema: Schema, options: DataOptions
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The inputs of new rows, and notes."""
    options = (
        options
        if schema.has_header is not False or options.header
        else dataclasses.replace(options, header=False)
    )
    sheet = read_sheet(path, options, [field.name for field in schema.inputs] * _is_named(schema))
    return inputs_like(sheet, schema), sheet.notes


def inputs_like(sheet: Sheet, schema: Schema) -> np.ndarray:
    if sheet.layout == "objects" and not _is_named(schema):
        raise InputError(
            "The run does not name its columns, and fields have no fixed order. "
            "Give a table whose columns are in the training file's order."
        )
    return _encode_like(sheet, schema, labelled=False)[0]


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
    mark = "comma" if schema.has_decimal_commas else None
    sheet = dataclasses.replace(sheet, learnt=Notation(mark, schema.date_order, False))
    if sheet.names is None or not _is_named(schema):
        titles = (
            names
            if len(titles) == len(names)
            else names[: schema.label] + names[schema.label + 1 :]
        )
        if len(titles) != len(sheet.columns):
            raise InputError(
                f"{sheet.path} has {len(sheet.columns)} columns, and the training data "
                f"had {len(names)}. "
                "Give the same ones, with or without the label."
            )
    places = {fold(title): place for place, title in enumerate(titles)}
    if lacking := [field.name for field in schema.inputs if fold(field.name) not in places]:
        raise InputError(
            f"{sheet.path} has no column '{lacking[0]}', which the training data had. "
            "Add it, or rename one."
        )
    label = places.get(fold(schema.target.name)) if labelled else None
    inputs = encode(sheet, [places[fold(field.name)] for field in schema.inputs], schema)
    return inputs, None if label is None else read_labels(sheet, label, schema.target, is_open)
