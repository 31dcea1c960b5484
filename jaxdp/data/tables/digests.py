"""Which of a table's rows are one user's, and which are copies."""

from collections.abc import Collection

import numpy as np

from jaxdp.data.dataset import Split
from jaxdp.data.identity import digests, fold
from jaxdp.data.tables.cells import Column, key_of
from jaxdp.data.tables.labels import spellings_of
from jaxdp.data.tables.schema import Schema
from jaxdp.data.tables.sheet import Sheet

_ODD = np.uint64(0xD6E8FEB86659FD93)


def of_cells(column: Column) -> np.ndarray:
    return digests(fold(name).encode() for name in column.cells.to_pylist())[column.codes]


def owners_of(sheet: Sheet, index: int) -> np.ndarray:
    column = sheet.columns[index]
    sheet.refuse(index, ~column.holds("."), "so the row has no user. Give each row's user.")
    return digests(key_of(name).encode() for name in column.cells.to_pylist())[column.codes]


def copies(sheet: Sheet, ignored: Collection[str], label: int) -> np.ndarray:
    """A digest of each row as it is written.

    Rows that share one cast the same votes, so any may vote for all.
    """
    target = sheet.columns[label]
    total = digests(name.encode() for name in spellings_of(target))[target.codes]
    for title, column in zip(sheet.titles, sheet.columns, strict=True):
        if title not in ignored:
            cells = digests(cell.encode() for cell in column.folded.to_pylist())[column.codes]
            words = _mixed(_mixed(cells ^ digests([fold(title).encode()])))
            total += np.where(column.is_missing[column.codes], 0, words)
    return total


def contents(sheet: Sheet, schema: Schema, rows: Split) -> np.ndarray:
    """A digest of each row's values.

    Its encoding would do, but that rounds numbers and merges categories.
    """
    total = rows.labels.view(np.uint32).astype(np.uint64)
    for index, field in enumerate(schema.fields):
        if index != schema.label and field.kind != "ignore":
            column = sheet.columns[index]
            if field.kind in ("category", "text", "time"):
                words = np.where(column.is_missing[column.codes], 0, of_cells(column))
            else:
                values = sheet.values(index, field.kind)
                if field.kind == "date" and schema.encoding > 1:
                    values = values + np.nan_to_num(column.hours())[column.codes] / (24 * 366)
                words = np.nan_to_num(values + 0.0, nan=np.pi).view(np.uint64)
            total = _mixed(_mixed(total ^ words))
    return total


def _mixed(words: np.ndarray) -> np.ndarray:
    return (words ^ words >> 32) * _ODD
