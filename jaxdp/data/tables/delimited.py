"""Reads CSV and its relatives, as spreadsheets save them."""

import collections
import contextlib
import csv
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from jaxdp.data.form import Form
from jaxdp.data.identity import fold
from jaxdp.data.records import open_lines
from jaxdp.data.tables.cells import Column
from jaxdp.data.tables.sheet import Sheet, check_shape, gather_columns
from jaxdp.errors import InputError

Row: TypeAlias = tuple[int, list[str]]  # the line where it starts, and its cells

_SEPARATORS = "\t;|,"  # a comma is last, since decimal commas split rows evenly too
_CLOSE = 0.8
_SAMPLED_LINES, _MOST_TITLES = 200, 20


def read_delimited(path: Path, form: Form, expected: Collection[str] = ()) -> Sheet:
    """A row that holds all the `expected` names is the header."""
    with open_lines(path) as lines:
        head = list(itertools.islice(lines, _SAMPLED_LINES))
        declared = re.fullmatch(r"sep=(.)\s*", head[0], re.IGNORECASE) if head else None
        head[: bool(declared)] = ["\n"] * bool(declared)
        separator = declared[1] if declared else max(_SEPARATORS, key=lambda one: _evenness(head, one))
        rivals = [] if declared else _SEPARATORS[: _SEPARATORS.index(separator)]
        rival = next(
            (one for one in rivals if _evenness(head, one) > max(_CLOSE * _evenness(head, separator), 0)), None
        )
        spanning: list[int] = []
        rows = _rows(path, itertools.chain(head, lines), separator, spanning)
        sample = list(itertools.islice(rows, _SAMPLED_LINES))
        if not sample:
            raise InputError(f"{path} holds no rows. Give a table with a row for each example.")
        width = collections.Counter(len(cells) for _, cells in sample[::-1]).most_common(1)[0][0]
        check_shape(path, 0, width)
        start, names = _find_header(path, sample, width, form.header, {fold(name) for name in expected})
        width = width if names is None else len(names)
        body = itertools.chain(sample[start + (names is not None) :], rows)
        columns, numbers = gather_columns(path, (_fitted(path, row, width) for row in body), width)
    # A spreadsheet pads its rows out to the widest title or stray format.
    kept = [n for n, one in enumerate(columns) if (names and names[n]) or one.holds(".").any() or not names]
    while not names and len(kept) > 1 and not columns[kept[-1]].holds(".").any():
        kept.pop()
    notes = tuple(
        f"{path}: skipped line {line} as a title: {' '.join(cells).strip()[:60]}" for line, cells in sample[:start]
    )
    if spanning:
        notes += (f"{path}: {len(spanning):,} rows have a quoted cell of several lines, from line {spanning[0]}.",)
    names = names and [names[n] for n in kept]
    has_wide_title = any(len(cells) >= width and _filled(cells[1:]) for _, cells in sample[:start])
    has_gap = kept != list(range(len(kept))) or not all(names or ())
    is_shaped = has_wide_title or has_gap or not (kept and columns[kept[-1]].holds(".").any())
    sheet = Sheet(path, names, [columns[n] for n in kept], numbers, form.decimal, notes, separator != ";")
    padded_title = next((line for line, cells in sample[:start] if names is None and len(cells) >= width), None)
    return dataclasses.replace(sheet, rival_separator=rival, is_shaped_by_header=is_shaped, padded_title=padded_title)


def _evenness(lines: list[str], separator: str) -> int:
    """How many lines it cuts into the same number of cells, two or more."""
    widths = collections.Counter[int]()
    with contextlib.suppress(csv.Error):  # reported when the file is read
        widths.update(len(cells) for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True))
    return max((count for width, count in widths.items() if width > 1), default=-(separator != ","))


def _rows(path: Path, lines: Iterable[str], separator: str, spanning: list[int]) -> Iterator[Row]:
    """`spanning` gets each line where a row starts that runs over several."""
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if reader.line_num > line:
                spanning.append(line)
                inner = (part for cell in cells for part in cell.split("\n")[1:-1])
                if len(cells) > 1 + (separator == ",") and any(x.count(separator) == len(cells) - 1 for x in inner):
                    raise csv.Error("a cell holds whole rows")
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}, has a stray quote or too long a cell ({error}). Correct it.") from error


def _fitted(path: Path, row: Row, width: int) -> Row:
    line, cells = row
    if len(cells) == width:
        return row
    if len(cells) < width or _filled(cells[width:]):
        raise InputError(
            f"{path}, line {line}, has {len(cells)} cells where {width} are expected. "
            "Complete or remove it, and put quotes around a cell that holds the separator."
        )
    return line, cells[:width]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(
    path: Path, sample: list[Row], width: int, stated: bool | None, expected: set[str]
) -> tuple[int, list[str] | None]:
    """How many rows are titles, and the names in the row after them if it is a header."""
    rows = [cells for _, cells in sample]

    def below(start: int) -> list[list[str]]:
        return [cells for cells in rows[start + 1 :] if len(cells) == width]

    def names_at(start: int) -> list[str]:
        names, body = [name.strip() for name in rows[start]], below(start)
        if len(names) == width - 1 and len({cells[0] for cells in body if cells[-1].strip()}) == len(body):
            return ["", *names]  # R writes no name above its rows' numbers
        return (names + [""] * width)[: max(width, *(n + 1 for n, name in enumerate(names) if name))]

    def holds_expected(start: int) -> bool:
        places = {fold(name): n for n, name in enumerate(names_at(start)[:width]) if fold(name) in expected}
        recurs = any(fold(cells[n]) == name for cells in below(start) for name, n in places.items())
        return bool(expected) and set(places) == expected and not recurs

    usual = sorted(map(_filled, rows))[len(rows) // 2]
    full = [n for n, cells in enumerate(rows[:_MOST_TITLES]) if _filled(cells) > max(0.6 * usual, min(usual - 1, 1))]
    if stated is not False:
        if (start := next(filter(holds_expected, full), None)) is not None:
            return start, names_at(start)
        start = next((n for n in full if len(rows[n]) >= usual or names_at(n)[0] == ""), 0)
        if stated or _is_header(path, (sample[start][0], names_at(start)), below(start)):
            return start, names_at(start)
    # With no header to mark their end, only lines of one cell are titles.
    return next((n for n, cells in enumerate(rows) if usual < 2 or _filled(cells[1:])), 0), None


def _is_header(path: Path, first: Row, below: list[list[str]]) -> bool:
    """A mistake here would publish a private row as the columns' names, so doubt is an error."""
    line, cells = first
    counted = cells[cells[0] == "" : -1]
    if (
        counted == list(map(str, range(len(counted))))
        and len(counted) + (cells[0] == "") > 2
        and _counts_alone(counted, below)
    ):
        return True  # as pandas names an array's columns
    top, for_header, against, is_last_new, has_doubt = Column.of(cells), 0, 0, False, False
    for cell, code, rest in zip(cells, top.codes, zip(*below, strict=True), strict=False):
        if top.is_missing[code]:
            continue
        column, is_value = Column.of(rest), top.is_number[code] or top.is_date[code]
        values = column.share(column.is_number | column.is_date)
        has_doubt |= values > 0.5 and not is_value  # so that one more row cannot turn a header into data
        if values > 0.9:
            for_header, against, is_last_new = for_header + (not is_value), against + is_value, False
        else:
            is_last_new = fold(cell) not in set(map(fold, rest))
            against += not is_last_new
    if for_header and not against:
        return True
    if against and not has_doubt and not (is_last_new and len({row[-1] for row in below}) < len(below) / 10):
        return False
    if not below:
        return not (top.is_number | top.is_date).any()
    raise InputError(
        f"{path}, line {line}, could be the columns' names or a row of data. "
        "Give --header or --noheader, or the label's name as label=NAME."
    )


def _counts_alone(counted: list[str], below: list[list[str]]) -> bool:
    """Among small whole numbers, a row of data could also read 0, 1, 2."""
    return not all(cell.strip().isdecimal() and int(cell) < 100 for row in below for cell in row[1 : len(counted)])
