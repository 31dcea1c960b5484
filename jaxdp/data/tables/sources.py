"""Reads any kind of table into a sheet of text, so that all kinds give the same result."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from jaxdp.data.form import Form
from jaxdp.data.identity import fold
from jaxdp.data.limits import check_size
from jaxdp.data.records import JSON_LINES, open_lines, read_objects
from jaxdp.data.tables.cells import Column
from jaxdp.data.tables.delimited import read_delimited
from jaxdp.data.tables.sheet import PARQUET, Sheet, check_shape, gather_columns
from jaxdp.errors import InputError

_MOST_BYTES = 2 * 2**30


def read_sheet(path: Path, form: Form, expected: Collection[str] = ()) -> Sheet:
    if not path.is_file():
        raise InputError(f"{path} is not a file that exists. Give a table, such as a .csv or a .parquet file.")
    check_size(str(path), path.stat().st_size, _MOST_BYTES)
    if path.suffix.lower() in PARQUET:
        return _read_parquet(path, form)
    return _read_json(path, form) if path.suffix.lower() in JSON_LINES else read_delimited(path, form, expected)


def _read_parquet(path: Path, form: Form) -> Sheet:
    try:
        facts = parquet.read_metadata(path)
        check_shape(path, facts.num_rows, facts.num_columns)
        check_size(str(path), sum(facts.row_group(n).total_byte_size for n in range(facts.num_row_groups)), _MOST_BYTES)
        schema = facts.schema.to_arrow_schema()
        if nested := [field.name for field in schema if pa.types.is_nested(field.type)]:
            raise InputError(f"{path} has lists or records in column '{nested[0]}'. Give each value its own column.")
        names = [name for name in schema.names if not name.startswith("__index_level_")]  # pandas's row numbers
        table = parquet.ParquetFile(path, read_dictionary=names).read(names)
        columns = [_as_text(column) for column in table.columns]
    except (InputError, PermissionError):
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"{path} is damaged, or is no Parquet table of text and numbers ({error}). Save it again."
        ) from error
    return Sheet(path, [name.strip() for name in names], columns, 1 + np.arange(facts.num_rows), form.decimal)


def _as_text(values: pa.ChunkedArray) -> Column:
    """Only the distinct values become text, so a long one that repeats is held once."""
    coded = pc.dictionary_encode(values).combine_chunks()
    cells = pa.concat_arrays([coded.dictionary.cast(pa.large_string()), pa.array([""], pa.large_string())])
    used, codes = np.unique(coded.indices.cast(pa.int32()).fill_null(len(cells) - 1).to_numpy(), return_inverse=True)
    column = Column(cells.take(used))
    column.codes, column.is_typed = column.codes[codes], coded.dictionary.type not in (pa.string(), pa.large_string())
    return column


def _read_json(path: Path, form: Form) -> Sheet:
    """A field that a line lacks is missing there, so a first pass finds all the fields."""
    spellings: dict[str, str] = {}
    with open_lines(path) as lines:
        for _, found in read_objects(path, lines):
            spellings |= {name: fold(name) for name in found if name not in spellings}
            check_shape(path, 0, len(spellings))
    names = {folded: name.strip() for name, folded in reversed(spellings.items())}
    places = {folded: place for place, folded in enumerate(dict.fromkeys(spellings.values()))}

    def cells(line: int, found: dict[str, Any]) -> tuple[int, list[str]]:
        row = [""] * len(places)
        for name, value in found.items():
            if isinstance(value, list | dict):
                raise InputError(f"{path}, line {line}, has a list or object in '{name}'. Give each value a field.")
            row[places[spellings[name]]] = value if isinstance(value, str) else json.dumps(value)
        return line, row

    with open_lines(path) as lines:
        columns, numbers = gather_columns(path, (cells(*one) for one in read_objects(path, lines)), len(places))
    return Sheet(path, [names[folded] for folded in places], columns, numbers, form.decimal)
