"""Reads a table that is in memory into a sheet, so that it means what the same file would."""

from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdp.data.tables.cells import Column
from jaxdp.data.tables.sheet import Sheet, check_shape
from jaxdp.data.tables.sources import as_text
from jaxdp.errors import InputError

_SOURCE = Path("The data")
_FORMS = "Give a DataFrame, a dict, a list of dicts, or an array with a row for each example."


def sheet_of(rows: Any) -> Sheet:
    """A dict holds one row's cells, or else a list of cells for each column."""
    has_fields = isinstance(rows, Mapping)
    if isinstance(rows, Sequence) and rows and all(isinstance(row, Mapping) for row in rows):
        has_fields, fields = True, dict.fromkeys(name for row in rows for name in row)
        rows = {name: [row.get(name) for row in rows] for name in fields}
    names, values = _names_and_columns(rows)
    lengths = {len(column) for column in values}
    if len(lengths) != 1:
        raise InputError(f"The data has no columns, or columns of several lengths. {_FORMS}")
    count = lengths.pop()
    check_shape(_SOURCE, count, len(values))
    # pandas numbers the columns of an array.
    is_named = names != list(range(len(names)))
    return Sheet(
        _SOURCE,
        [str(name).strip() for name in names] if is_named else None,
        [column_of(name, column) for name, column in zip(names, values, strict=True)],
        1 + np.arange(count),
        layout="objects" if has_fields and is_named else "columns",
        line_name="row",
    )


def _names_and_columns(rows: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return rows.column_names, rows.columns
    # A pandas DataFrame, or one of its rows.
    if isinstance(rows, Mapping) or hasattr(rows, "items"):
        pairs = list(rows.items())
        cells = [[value] if _is_cell(value) else value for _, value in pairs]
        return [name for name, _ in pairs], cells
    if hasattr(rows, "__arrow_c_stream__"):
        return _names_and_columns(pa.table(rows))
    array = rows if isinstance(rows, np.ndarray) else np.asarray(rows, object)
    if array.ndim != 2:
        raise InputError(f"The data is no table. {_FORMS}")
    return list(range(array.shape[1])), list(array.T)


def _written(cell: Any) -> Any:
    if not _is_cell(cell) or isinstance(cell, Mapping):
        raise InputError(f"The data has lists or records for cells. {_FORMS}")
    return "" if str(cell) in ("<NA>", "NaT") else str(cell)


def _is_cell(value: Any) -> bool:
    return isinstance(value, str | bytes | Mapping) or not isinstance(value, Sized)


def column_of(name: Any, cells: Any) -> Column:
    try:
        typed = cells if isinstance(cells, pa.ChunkedArray) else pa.array(cells, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        typed = None
    except UnicodeError as error:
        raise InputError(
            f"The data holds half of a surrogate pair in column '{name}'. Fix or remove it."
        ) from error
    # Numbers among words, as a file may hold too, or a type of pandas's own, such as a period.
    kind = typed.type if typed is not None else None
    if kind is None or isinstance(getattr(kind, "value_type", kind), pa.ExtensionType):
        typed = pa.array([_written(cell) for cell in cells])
    if pa.types.is_nested(typed.type):
        raise InputError(
            f"The data has lists or records in column '{name}'. Give each value its own column."
        )
    return as_text(typed if isinstance(typed, pa.ChunkedArray) else pa.chunked_array([typed]))
