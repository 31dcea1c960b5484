"""Reads the first sheet of an Excel workbook."""

import contextlib
import dataclasses
import datetime
import itertools
import warnings
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import openpyxl

from jaxdp.data.limits import check_size
from jaxdp.data.lines import MOST_UNPACKED
from jaxdp.data.options import DataOptions
from jaxdp.data.tables.grid import SAMPLED_LINES, Row, read_grid
from jaxdp.data.tables.sheet import Sheet
from jaxdp.errors import InputError


def read_workbook(path: Path, options: DataOptions, expected: Collection[str]) -> Sheet:
    """A formula gives the value that was saved with it."""
    options = dataclasses.replace(options, decimal=options.decimal or "point")
    notes: tuple[str, ...] = ()
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(str(path), sum(part.file_size for part in archive.infolist()), MOST_UNPACKED)
        # openpyxl warns of the styles and extensions that it skips.
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.closing(
                openpyxl.load_workbook(path, read_only=True, data_only=True)
            ) as book,
        ):
            first, *others = (one for one in book.worksheets if one.sheet_state == "visible")
            if others:
                notes = (f"{path}: only the first sheet, '{first.title}', is read.",)
            first.reset_dimensions()  # many programs write them wrong
            sheet = read_grid(path, _rows(first, options.decimal == "comma"), options, expected)
    except InputError as error:
        hint = [f"{note} If the table is on another, move that to the front." for note in notes]
        raise InputError(" ".join([str(error), *hint])) from error
    except PermissionError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have their own kinds
        raise InputError(
            f"{path} is damaged, locked or no .xlsx workbook ({error}). Save it again."
        ) from error
    return dataclasses.replace(sheet, notes=notes + sheet.notes, line_name="row")


def _rows(worksheet: Any, has_commas: bool) -> Iterator[Row]:
    """A workbook stores no blank cells at a row's end, so short rows are filled out."""

    def filled() -> Iterator[Row]:
        for number, values in enumerate(worksheet.iter_rows(values_only=True), start=1):
            cells = [_as_text(value, has_commas) for value in values]
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield number, cells

    rows = filled()
    sample = list(itertools.islice(rows, SAMPLED_LINES))
    width = max((len(cells) for _, cells in sample), default=0)
    for number, cells in itertools.chain(sample, rows):
        yield number, cells + [""] * (width - len(cells))


def _as_text(value: Any, has_commas: bool) -> str:
    if value is None:
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, float) and has_commas:
        return str(value).replace(".", ",")
    return str(value)
