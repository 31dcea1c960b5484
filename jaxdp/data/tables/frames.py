"""A data set from what scikit-learn passes to `fit`: a table in memory, and labels beside it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jaxdp.data.census import Census, UnlearntError
from jaxdp.data.classes import OTHER
from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.options import DataOptions
from jaxdp.data.tables.cells import Column
from jaxdp.data.tables.fitting import may_be_identifier
from jaxdp.data.tables.in_memory import column_of, sheet_of
from jaxdp.data.tables.load import whole_table
from jaxdp.data.tables.schema import Field, Schema, fields_of
from jaxdp.data.tables.sheet import Sheet
from jaxdp.errors import InputError

LABEL, USER = "(y)", "(users)"


class Read(NamedTuple):
    dataset: Dataset
    schema: Schema
    names: list[str]  # of the table's own columns
    warnings: list[str]


def read(
    rows: Any,
    labels: Column,
    target: Field,
    users: np.ndarray | None,
    listed: list[Field],
    census: Census | None,
) -> Read:
    """All the rows are for training. A column's dtype declares its kind, where it implies one."""
    sheet = sheet_of(rows)
    names = sheet.titles if sheet.names else [f"x{n}" for n in range(len(sheet.columns))]
    sheet = dataclasses.replace(sheet, names=names, layout="columns")
    given = {sheet.find(f"'{field.name}' in schema", field.name): field for field in listed}
    for place, column in enumerate(sheet.columns):
        if place not in given and (kind := _kind_of(column, names[place])):
            given[place] = Field(names[place], kind)
    fields = [dataclasses.replace(field, name=names[place]) for place, field in given.items()]
    added = {LABEL: labels} | ({} if users is None else {USER: column_of(USER, users)})
    sheet = dataclasses.replace(
        sheet, names=[*names, *added], columns=[*sheet.columns, *added.values()]
    )
    options = DataOptions(label=LABEL, header=True)
    owner = None if users is None else USER
    dataset = whole_table(sheet, None, options, owner, [*fields, target], census).dataset
    assert dataset.table
    schema = dataset.table.schema
    if OTHER in (schema.target.values or ()):
        raise UnlearntError("Many rows have labels too rare to publish.", "--classes", {})
    # The trainer wants rows to evaluate on. These are nobody's.
    nobody = Split(*(np.zeros_like(column[:1]) for column in dataset.train))
    dataset = dataclasses.replace(dataset, held_out=nobody)
    return Read(dataset, schema, names, _warnings(dataset, schema, given))


def named(rows: Any, names: list[str]) -> Sheet:
    return dataclasses.replace(sheet_of(rows), names=names, layout="columns")


def class_labels(labels: np.ndarray) -> tuple[Column, dict[str, Any]]:
    """The labels as a column of names, and each name's value."""
    values = [x.item() if isinstance(x, np.generic) else x for x in labels.tolist()]
    names = {value: _name_of(value) for value in dict.fromkeys(values)}
    if len({*map(type, values)}) > 1:
        raise InputError("Unknown label type: y mixes types. Make them all numbers, or all text.")
    return Column.of([names[x] for x in values]), {name: value for value, name in names.items()}


def class_field(values: dict[str, Any], classes: Any) -> Field:
    """It adds the `classes` to the `values`."""
    if classes is None:
        return Field(LABEL, "category")
    if isinstance(classes, str):
        raise InputError(f'classes={classes!r} is no list. Give the labels, or "public".')
    listed = class_labels(np.array(list(classes), object))[1]
    if len(listed) < 2:
        raise InputError("There is only one class, or none. Give two or more.")
    if unlisted := values.keys() - listed.keys():
        raise InputError(f"y has the label {values[min(unlisted)]!r}. Add it to classes.")
    values |= listed
    return Field(LABEL, "category", values=tuple(sorted(listed)))


def number_labels(labels: np.ndarray, bounds: Sequence[float] | None) -> tuple[Column, Field]:
    entry = "number" if bounds is None else np.asarray(bounds).tolist()
    return column_of(LABEL, labels), fields_of({LABEL: entry}, "bounds")[0]


def _name_of(value: Any) -> str:
    """One that no rule for a file's labels, such as ignoring letter case, can merge."""
    if isinstance(value, str):
        return f"s{value.encode(errors='surrogatepass').hex()}"
    if not isinstance(value, int | float) or math.isnan(value):
        raise InputError(f"Unknown label type: y holds {value!r}. Fill it in, or drop its row.")
    if not float(value).is_integer():
        raise InputError(
            f"Unknown label type: y holds {value}, which is continuous. Use PrivateRegressor."
        )
    return f"n{int(value)}"


def _kind_of(column: Column, name: str) -> str | None:
    dtype = column.dtype
    if pa.types.is_boolean(dtype):
        return "category"
    if pa.types.is_timestamp(dtype) or pa.types.is_date(dtype):
        return "date"
    is_number = pa.types.is_integer(dtype) or pa.types.is_floating(dtype)
    return "number" if is_number and not may_be_identifier(name) else None


def _warnings(dataset: Dataset, schema: Schema, given: dict[int, Field]) -> list[str]:
    """What `jaxdp train` would say on standard error, and the owner would want to act on."""
    found = []
    if not dataset.is_regression and (rare := int((dataset.train.labels < 0).sum())):
        found.append(
            f"{rare:,} rows have a label too rare to publish, and are not learnt from. "
            "If those labels are public, give classes."
        )
    ignored = [
        field.name
        for place, field in enumerate(schema.fields)
        if field.kind == "ignore" and place not in given and field.name != USER
    ]
    if ignored:
        found.append(f"Left out as identifiers: {', '.join(ignored)}. A schema can keep them.")
    return found
