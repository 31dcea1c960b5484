"""Finds the texts that a finished classifier is to read, in whatever a user gives it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdp.data.lines import suffix_of
from jaxdp.data.options import DataOptions
from jaxdp.data.records import read_records
from jaxdp.data.tables.declared import names_among
from jaxdp.data.tables.in_memory import sheet_of
from jaxdp.data.tables.sheet import Sheet
from jaxdp.data.tables.sources import read_sheet
from jaxdp.data.tables.texts import text_places
from jaxdp.errors import InputError


def sheet_of_texts(rows: Any, stored: DataOptions, options: DataOptions) -> tuple[Sheet, list[int]]:
    """With the places of its texts. A .txt file has a text on each line."""
    names = stored.text_columns
    if isinstance(rows, os.PathLike) and suffix_of(Path(rows)) == ".txt" and len(names) == 1:
        rows = read_records(Path(rows), DataOptions())
    if isinstance(rows, os.PathLike):
        sheet = read_sheet(Path(rows), options, names_among(*names))
    else:
        sheet = sheet_of(as_columns(rows, names))
    return sheet, text_places(sheet, stored)


def as_columns(rows: Any, names: list[str]) -> Any:
    """A text, or a list of texts or of pairs, becomes a dict of columns. A table stays as it is."""
    rows = [rows] if isinstance(rows, str) else rows
    is_list = isinstance(rows, Sequence | np.ndarray) or getattr(rows, "ndim", 0) == 1
    if not is_list or any(isinstance(row, Mapping) for row in rows):
        return rows
    texts = [[row] if isinstance(row, str) or not np.ndim(row) else list(row) for row in rows]
    if not texts or any(len(row) != len(names) for row in texts):
        kind = "texts" if len(names) == 1 else "pairs of texts"
        raise InputError(f"The run classifies {kind}. Give a list of those, or a table.")
    return dict(zip(names, map(list, zip(*texts, strict=True)), strict=True))
