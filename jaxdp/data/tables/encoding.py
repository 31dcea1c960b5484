"""Puts each cell at a position on a ruler that no row had a say in. A model sees the two marks beside it."""

import numpy as np

from jaxdp.data.identity import digests, fold
from jaxdp.data.tables.schema import Field, Schema
from jaxdp.data.tables.sheet import Sheet
from jaxdp.errors import InputError

# A stored run depends on each of these, so a change needs a new format version.
_MARKS_PER_DOUBLING, _FINEST, _DOUBLINGS = 3, 2.0**-10, 42
_BOUNDED_MARKS, _YEARS, _HASH_SLOTS = 17, (1900, 2100), 64
_MOST_RULED_NUMBERS, _MOST_MARKS = 48, 2**16


def ruler_lengths(schema: Schema) -> tuple[int, ...]:
    """The marks of each input, the last of which means missing. 0 is for a number that a model sees as it is."""
    lengths: list[int] = []
    for field in schema.inputs:
        if field.kind == "category":
            lengths += [len(field.values) + 1] if field.values else [_HASH_SLOTS + 1] * 2
        else:
            lengths.append(0 if field.kind == "number" and _is_wide(schema) else _span(field) + 2)
    if not 0 < sum(max(length, 1) for length in lengths) <= _MOST_MARKS:
        raise InputError(
            f"The table makes {sum(lengths):,} features, and 1 to {_MOST_MARKS:,} are allowed. Beside the label, "
            "give columns with a known separator; or with schema=FILE, ignore some or list their categories."
        )
    return tuple(lengths)


def encode(sheet: Sheet, places: list[int], schema: Schema) -> np.ndarray:
    """`places` has the sheet's column for each of the schema's inputs."""
    positions, filled, is_wide = (
        np.empty((len(sheet.lines), len(ruler_lengths(schema))), np.float32),
        0,
        _is_wide(schema),
    )
    for field, index in zip(schema.inputs, places, strict=True):
        found = (
            _categories(sheet, index, field) if field.kind == "category" else [_values(sheet, index, field, is_wide)]
        )
        for column in found:
            positions[:, filled], filled = column, filled + 1
    return positions


def _is_wide(schema: Schema) -> bool:
    """A ruler for each pixel or embedding would cost much time, and gather much noise."""
    return sum(field.kind == "number" for field in schema.inputs) > _MOST_RULED_NUMBERS


def _span(field: Field) -> int:
    if field.kind == "date":
        return _YEARS[1] - _YEARS[0]
    return _BOUNDED_MARKS - 1 if field.bounds else 2 * _DOUBLINGS * _MARKS_PER_DOUBLING


def _values(sheet: Sheet, index: int, field: Field, is_wide: bool) -> np.ndarray:
    values, bounds = (sheet.years(index), _YEARS) if field.kind == "date" else (sheet.numbers(index), field.bounds)
    values = values.clip(-1e30, 1e30)
    if bounds:
        share = ((values - bounds[0]) / (bounds[1] - bounds[0])).clip(0, 1)
    else:
        share = (np.sign(values) * np.log2(1 + np.abs(values) / _FINEST) / _DOUBLINGS).clip(-1, 1) / 2 + 0.5
    if is_wide and field.kind == "number":
        return np.nan_to_num(share if bounds else np.arcsinh(values))
    return np.nan_to_num(share * _span(field), nan=_span(field) + 1)


def _categories(sheet: Sheet, index: int, field: Field) -> list[np.ndarray]:
    column = sheet.columns[index]
    names = [name.casefold() for name in column.folded.to_pylist()]
    if field.values:
        slots = {fold(value): slot for slot, value in enumerate(field.values)}
        listed = np.array([slots.get(name, len(slots)) for name in names])
        sheet.refuse(index, (listed == len(slots)) & ~column.is_missing, "which the schema does not list. Correct one.")
        return [listed[column.codes]]
    # Two hashes, so that two categories are seldom alike in both.
    hashes = digests(name.encode() for name in names)
    return [
        np.where(column.is_missing, _HASH_SLOTS, (hashes >> shift) % _HASH_SLOTS)[column.codes] for shift in (0, 32)
    ]
