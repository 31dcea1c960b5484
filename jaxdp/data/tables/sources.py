"""Reads any kind of table into a sheet of text, so that all kinds give the same result."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from jaxdp.data.identity import fold
from jaxdp.data.limits import check_size
from jaxdp.data.lines import JSON_LINES, json_array, open_lines, read_objects, suffix_of
from jaxdp.data.options import DataOptions
from jaxdp.data.tables.cells import Column
from jaxdp.data.tables.delimited import read_delimited
from jaxdp.data.tables.sheet import PARQUET, Sheet, check_shape, gather_columns
from jaxdp.errors import InputError

_MOST_BYTES = 2 * 2**30
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_sheet(path: Path, options: DataOptions, expected: Collection[str] = ()) -> Sheet:
    if not path.is_file():
        raise InputError(
            f"{path} is not a file that exists. Give a table, such as a .csv or a .parquet file."
        )
    check_size(str(path), path.stat().st_size, _MOST_BYTES)
    suffix = suffix_of(path)
    if suffix in PARQUET:
        return _read_parquet(path, options)
    if suffix == ".xlsx":
        from jaxdp.data.tables.workbook import read_workbook  # openpyxl is slow to import

        return read_workbook(path, options, expected)
    if suffix == ".json":
        records = json_array(path)
        return _of_objects(path, lambda: enumerate(records, start=1), options, "record")
    if suffix in JSON_LINES:
        return _of_objects(path, lambda: _json_lines(path), options, "line")
    return read_delimited(path, options, expected)


def _read_parquet(path: Path, options: DataOptions) -> Sheet:
    try:
        facts = parquet.read_metadata(path)
        check_shape(path, facts.num_rows, facts.num_columns)
        check_size(
            str(path),
            sum(facts.row_group(n).total_byte_size for n in range(facts.num_row_groups)),
            _MOST_BYTES,
        )
        schema = facts.schema.to_arrow_schema()
        if nested := [field.name for field in schema if pa.types.is_nested(field.type)]:
            raise InputError(
                f"{path} has lists or records in column '{nested[0]}'. "
                "Give each value its own column."
            )
        # Pandas's row numbers.
        names = [name for name in schema.names if not name.startswith("__index_level_")]
        table = parquet.ParquetFile(path, read_dictionary=names).read(names)
        columns = [as_text(column) for column in table.columns]
    except (InputError, PermissionError):
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"{path} is damaged, or is no Parquet table of text and numbers ({error}). "
            "Save it again."
        ) from error
    return Sheet(
        path,
        [name.strip() for name in names],
        columns,
        1 + np.arange(facts.num_rows),
        options.decimal,
        layout="columns",
        line_name="row",
    )


def as_text(values: pa.ChunkedArray) -> Column:
    """Only the distinct values become text, so a long one that repeats is held once."""
    coded = pc.dictionary_encode(values).combine_chunks()
    cells = pa.concat_arrays(
        [coded.dictionary.cast(pa.large_string()), pa.array([""], pa.large_string())]
    )
    used, codes = np.unique(
        coded.indices.cast(pa.int32()).fill_null(len(cells) - 1).to_numpy(), return_inverse=True
    )
    column = Column(cells.take(used))
    column.codes = column.codes[codes]
    column.dtype = coded.dictionary.type
    return column


def _json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    with open_lines(path) as lines:
        yield from read_objects(path, lines)


def _of_objects(
    path: Path,
    objects: Callable[[], Iterator[tuple[int, Mapping[str, Any]]]],
    options: DataOptions,
    line_name: str,
) -> Sheet:
    """A field that an object lacks is missing there, so a first pass finds all the fields."""
    spellings: dict[str, str] = {}
    for _, found in objects():
        spellings |= {name: fold(name) for name in found if name not in spellings}
        check_shape(path, 0, len(spellings))
    names = {folded: name.strip() for name, folded in reversed(spellings.items())}
    places = {folded: place for place, folded in enumerate(dict.fromkeys(spellings.values()))}

    def cells(line: int, found: Mapping[str, Any]) -> tuple[int, list[str]]:
        row = [""] * len(places)
        for name, value in found.items():
            if isinstance(value, list | dict):
                raise InputError(
                    f"{path}, {line_name} {line}, has a list or object in '{name}'. "
                    "Give each value a field."
                )
            if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
                raise InputError(
                    f"{path}, {line_name} {line}, holds half of a surrogate pair in '{name}'. "
                    "Fix or remove it."
                )
            if value is not None or options.encoding == 1:
                cell = value if isinstance(value, str) else json.dumps(value)
                row[places[spellings[name]]] = cell
        return line, row

    columns, numbers = gather_columns(path, (cells(*one) for one in objects()), len(places))
    titles = [names[folded] for folded in places]
    return Sheet(
        path, titles, columns, numbers, options.decimal, layout="objects", line_name=line_name
    )
