"""Reads CSV and its relatives, as spreadsheets and people save them."""

import collections
import contextlib
import csv
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxdp.data.lines import open_lines
from jaxdp.data.options import DataOptions
from jaxdp.data.tables.grid import SAMPLED_LINES, Row, read_grid
from jaxdp.data.tables.sheet import Sheet
from jaxdp.errors import InputError

_SEPARATORS = "\t;|,"  # a comma is last, since decimal commas split rows evenly too
_CLOSE = 0.8


def read_delimited(path: Path, options: DataOptions, expected: Collection[str] = ()) -> Sheet:
    """A row that holds all the `expected` names is the header."""
    spanning: list[int] = []
    with open_lines(path) as lines:
        head = list(itertools.islice(lines, SAMPLED_LINES))
        if head and (declared := re.fullmatch(r"sep=(.)\s*", head[0], re.IGNORECASE)):
            head[0], separator, rival = "\n", declared[1], None
        else:
            separator, rival = _choose_separator(head)
        rows = _rows(path, itertools.chain(head, lines), separator, spanning)
        sheet = read_grid(path, rows, options, expected)
    notes = sheet.notes
    if spanning:
        notes += (
            f"{path}: {len(spanning):,} rows have a quoted cell of several lines, from "
            f"line {spanning[0]}.",
        )
    return dataclasses.replace(
        sheet, notes=notes, usually_points=separator != ";", rival_separator=rival
    )


def _choose_separator(lines: list[str]) -> tuple[str, str | None]:
    """Also returns any other that a few more rows would have made the choice."""
    evenness = {one: _evenness(lines, one) for one in _SEPARATORS}
    best = max(_SEPARATORS, key=evenness.__getitem__)
    # Cells often hold spaces, so those separate only where nothing else does, but in a title.
    if evenness[best] <= 1 and _evenness(lines, " ") > 2:
        return " ", None
    earlier = _SEPARATORS[: _SEPARATORS.index(best)]
    rivals = [one for one in earlier if evenness[one] > max(_CLOSE * evenness[best], 0)]
    return best, next(iter(rivals), None)


def _evenness(lines: list[str], separator: str) -> int:
    """How many lines it cuts into the same number of cells, two or more."""
    widths = collections.Counter[int]()
    with contextlib.suppress(csv.Error):  # reported when the file is read
        widths.update(map(len, _reader(lines, separator, strict=False)))
    return max((count for width, count in widths.items() if width > 1), default=-(separator != ","))


def _reader(lines: Iterable[str], separator: str, strict: bool = True) -> Any:
    if separator == " ":  # aligned columns end in spaces, which would be one more cell
        lines = (line.strip() + "\n" for line in lines)
    elif separator == "\t":
        lines = _with_plain_quotes(lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _with_plain_quotes(lines: Iterable[str]) -> Iterator[str]:
    """Many programs write tabs with no quoting, so a quotation mark may be part of the text.

    It is, where it makes no whole quoted cell, and the next line is a row of its own.
    """
    for line, following in itertools.pairwise(itertools.chain(lines, [""])):
        is_row = (
            '"' in line
            and "\t" in line
            and (not following or following.count("\t") == line.count("\t"))
        )
        if is_row and not _is_well_quoted(line):
            cells = line.rstrip("\n").replace('"', '""').split("\t")
            yield "\t".join(f'"{cell}"' for cell in cells) + "\n"
        else:
            yield line


def _is_well_quoted(line: str) -> bool:
    try:
        next(csv.reader([line], delimiter="\t", skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _rows(path: Path, lines: Iterable[str], separator: str, spanning: list[int]) -> Iterator[Row]:
    """`spanning` gets each line where a row starts that runs over several."""
    reader, line = _reader(lines, separator), 1
    try:
        for cells in reader:
            if reader.line_num > line:
                spanning.append(line)
                inner = (part for cell in cells for part in cell.split("\n")[1:-1])
                if len(cells) > 1 + (separator == ",") and any(
                    x.count(separator) == len(cells) - 1 for x in inner
                ):
                    raise csv.Error("a cell holds whole rows")
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}, has a stray quote or too long a cell ({error}). Correct it."
        ) from error
