"""A table's columns of text: as the inputs of a pretrained encoder, or as records to learn."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxdp.data.identity import fold
from jaxdp.data.options import DEFAULT_LENGTH, DataOptions
from jaxdp.data.tables.sheet import Sheet
from jaxdp.data.tables.sources import read_sheet
from jaxdp.errors import InputError


class Reader(Protocol):
    """As a pretrained encoder's `TextReader`."""

    @property
    def decode(self) -> Callable[[Sequence[int]], str]: ...

    def rows(self, *columns: Sequence[str], max_length: int) -> tuple[np.ndarray, np.ndarray]: ...


def text_places(sheet: Sheet, options: DataOptions) -> list[int]:
    return [sheet.find(f"'{name}' in --text", name) for name in options.text_columns]


def tokens_of(
    sheet: Sheet, places: Sequence[int], reader: Reader, options: DataOptions
) -> tuple[np.ndarray, np.ndarray]:
    """A row of tokens for each row, and whether it was cut."""
    length = DEFAULT_LENGTH if options.max_length is None else options.max_length
    return reader.rows(*(cells_of(sheet, place) for place in places), max_length=length)


def cells_of(sheet: Sheet, place: int) -> list[str]:
    column = sheet.columns[place]
    distinct = [cell.strip() for cell in column.cells.to_pylist()]
    return [distinct[code] for code in column.codes]


def objects_of(path: Path, options: DataOptions) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place, and its cells by their columns' names."""
    names = [name for name in (options.prompt_field, options.response_field) if name]
    # With names, no row can change where the header is, or how the cells are separated.
    sheet = read_sheet(path, options, names)
    for name in names:
        if sheet.names is None or fold(name) not in map(fold, sheet.titles):
            raise InputError(f"{path} has no header with a column '{name}'. Give a column's name.")
    columns = [cells_of(sheet, place) for place in range(len(sheet.columns))]
    for line, *cells in zip(sheet.lines, *columns, strict=True):
        yield f"{path}, {sheet.line_name} {line},", dict(zip(sheet.titles, cells, strict=True))
