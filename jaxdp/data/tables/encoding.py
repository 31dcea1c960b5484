"""Turns each cell into a model's inputs, by the schema alone.

Most inputs are a position among bins, and a model sees the two nearest.
"""

import collections
import math
import re
from typing import NamedTuple

import numpy as np

from jaxdp.data.identity import digests, fold
from jaxdp.data.scales import softly_standardised
from jaxdp.data.tables.schema import Field, Schema
from jaxdp.data.tables.sheet import Sheet
from jaxdp.errors import InputError

# A stored run depends on each of these, so a change needs a new encoding.
_BINS_PER_DOUBLING, _FINEST, _DOUBLINGS = 3, 2.0**-10, 42
_BOUNDED_BINS, _SCALED_BINS, _YEARS, _HASH_BINS = 17, 25, (1900, 2100), 64
_WORDS, _WORD_BINS = 32, 1024
_MOST_BINNED_NUMBERS, _MOST_FEATURES = 48, 2**16
_NO_BIN = -1
_AS_BOOLEANS = {"0": "false", "1": "true"}  # programs write them either way


class Input(NamedTuple):
    """As `jaxdp.models.bins.Bins` reads it."""

    bins: int  # the last of which means missing. 0 is for a plain number, and below 0, a word.
    height: float = 1


def inputs_of(schema: Schema) -> list[Input]:
    """Each field's, in the order of `encode`."""
    wide, is_first = is_wide(schema), schema.encoding == 1
    numbers = sum(field.kind in ("number", "date") for field in schema.inputs)
    # With many columns, the bins' noise adds up. So they shrink, and the plain numbers lead.
    height = 1 if is_first else min(1, math.sqrt(3 / max(numbers, 1)))
    inputs: list[Input] = []
    for field in schema.inputs:
        if field.kind == "category":
            hashed = Input(_HASH_BINS + 1, 1 if is_first else math.sqrt(0.5))
            inputs += [Input(len(field.values) + 1)] if field.values else [hashed] * 2
        elif field.kind == "text":
            inputs += [Input(-_WORD_BINS)] * _WORDS
        elif field.kind == "number" and wide:
            inputs.append(Input(0))
        elif field.kind != "time":
            has_line = _has_line(field, schema)
            inputs += (
                [Input(0), Input(_span(field) + 2, height)]
                if has_line
                else [Input(_span(field) + 2)]
            )
        if field.kind in ("date", "time") and not is_first:
            inputs.append(Input(24 + 2))
    features = sum(max(one.bins, 1) for one in inputs)
    if not features:
        raise InputError(
            "The table has no column to learn from, beside its label and any identifiers. "
            "Give columns with a known separator, and write measurements as plain numbers."
        )
    if features > _MOST_FEATURES:
        raise InputError(
            f"The table makes {features:,} features, and at most {_MOST_FEATURES:,} are allowed. "
            "In a schema, ignore some columns or list their categories."
        )
    return inputs


def encode(sheet: Sheet, places: list[int], schema: Schema) -> np.ndarray:
    """`places` has the sheet's column for each of the schema's inputs."""
    positions = np.empty((len(sheet.lines), len(inputs_of(schema))), np.float32)
    filled, wide = 0, is_wide(schema)
    for field, index in zip(schema.inputs, places, strict=True):
        if field.kind == "category":
            found = _categories(sheet, index, field, schema.encoding)
        elif field.kind == "text":
            found = _words(sheet, index)
        elif field.kind == "time":
            found = [np.nan_to_num(sheet.hours(index), nan=24 + 1)]
        else:
            found = _values(sheet, index, field, schema, wide and field.kind == "number")
        for column in found:
            positions[:, filled], filled = column, filled + 1
    return positions


def is_wide(schema: Schema) -> bool:
    """Bins for each pixel or embedding would cost much time, and gather much noise."""
    return sum(field.kind == "number" for field in schema.inputs) > _MOST_BINNED_NUMBERS


def _has_line(field: Field, schema: Schema) -> bool:
    """Whether the model sees the number itself too, and so can learn a trend with one weight."""
    return schema.encoding > 1 and bool(field.scale or field.bounds)


def _span(field: Field) -> int:
    if field.scale:
        return _SCALED_BINS - 1
    if field.kind == "date":
        return _YEARS[1] - _YEARS[0]
    return _BOUNDED_BINS - 1 if field.bounds else 2 * _DOUBLINGS * _BINS_PER_DOUBLING


def _values(
    sheet: Sheet, index: int, field: Field, schema: Schema, is_plain: bool
) -> list[np.ndarray]:
    values = sheet.values(index, field.kind).clip(-1e30, 1e30)
    bounds = _YEARS if field.kind == "date" else field.bounds
    if field.scale:
        if (blank := field.scale.blank) is not None:
            # Noise may put the quartile anywhere in the gap before the code.
            is_blank = (values - field.scale.centre) / (blank - field.scale.centre) > 0.9
            values = np.where(is_blank, np.nan, values)
        line = softly_standardised(values, field.scale)
        share = line / 12 + 0.5
    elif bounds:
        share = ((values - bounds[0]) / (bounds[1] - bounds[0])).clip(0, 1)
        line = share if schema.encoding == 1 else 4 * share - 2
    else:
        doublings = np.sign(values) * np.log2(1 + np.abs(values) / _FINEST)
        share, line = (doublings / _DOUBLINGS).clip(-1, 1) / 2 + 0.5, np.arcsinh(values)
    if is_plain:
        return [np.nan_to_num(line)]
    found = [np.nan_to_num(share * _span(field), nan=_span(field) + 1)]
    if _has_line(field, schema):
        found.insert(0, np.nan_to_num(line))
    if field.kind == "date" and schema.encoding > 1:
        column = sheet.columns[index]
        hours = column.hours()[column.codes]
        # Many programs write a bare date with midnight.
        found.append(np.where(hours > 0, hours, _NO_BIN))
    return found


def _categories(sheet: Sheet, index: int, field: Field, encoding: int) -> list[np.ndarray]:
    column = sheet.columns[index]
    names = [name.casefold() for name in column.folded.to_pylist()]
    if field.values:
        # Letter case counts only between values that the schema lists in both cases.
        folded = [*map(fold, field.values)]
        spellings = collections.Counter(folded)
        slots = {name: slot for slot, name in enumerate(folded) if spellings[name] == 1}
        exact = {value.strip(): slot for slot, value in enumerate(field.values)}
        cells = zip(column.cells.to_pylist(), names, strict=True)
        listed = np.array(
            [exact.get(cell.strip(), slots.get(name, len(folded))) for cell, name in cells]
        )
        sheet.refuse(
            index,
            (listed == len(folded)) & ~column.is_missing,
            "which the schema does not list. Correct one.",
        )
        return [listed[column.codes]]
    if encoding > 1:
        names = [_AS_BOOLEANS.get(name, name) for name in names]
    # Two hashes, so that two categories are seldom alike in both.
    hashes = digests(name.encode() for name in names)
    return [
        np.where(column.is_missing, _HASH_BINS, (hashes >> shift) % _HASH_BINS)[column.codes]
        for shift in (0, 32)
    ]


def _words(sheet: Sheet, index: int) -> list[np.ndarray]:
    """The hashes of a cell's first few distinct words."""
    column = sheet.columns[index]
    bins = np.full((len(column.cells), _WORDS), _NO_BIN, np.int16)
    for row, cell, is_missing in zip(
        bins, column.folded.to_pylist(), column.is_missing, strict=True
    ):
        words = [] if is_missing else list(dict.fromkeys(re.findall(r"\w+", cell)))[:_WORDS]
        row[: len(words)] = digests(word.encode() for word in words) % _WORD_BINS
    return list(bins[column.codes].T)
