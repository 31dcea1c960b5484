"""A table's cells as they were written, and where each came from."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from jaxdp.data.identity import fold
from jaxdp.data.tables.cells import Column
from jaxdp.errors import InputError

PARQUET = (".parquet", ".pq")
MOST_COLUMNS, MOST_CELLS = 4096, 2 * 10**8
_CELLS_AT_ONCE = 2**17


class Notation(NamedTuple):
    """How to read the cells that could mean two things.

    None is no verdict, and such a cell is then an error.
    """

    mark: str | None  # the decimal one
    order: str | None  # whether the "day" or the "month" is first
    assumes_points: bool  # whether 1.234 is a little over 1, with no verdict


@dataclasses.dataclass(frozen=True)
class Sheet:
    path: Path
    names: list[str] | None  # None for a file with no header
    columns: list[Column]
    lines: np.ndarray  # each row's line in the file, or its number from 1
    decimal: str | None = None  # the mark, if it is known
    notes: tuple[str, ...] = ()
    usually_points: bool = True
    notation: Notation | None = None  # with one, each cell is read by itself
    # That of the table which a model was trained on, for the cells that this one leaves open.
    learnt: Notation | None = None
    rival_separator: str | None = None  # one that a few more rows would have made the choice
    # Whether the other rows would read otherwise, were the header a row.
    is_shaped_by_header: bool = False
    # The line of a title that is as wide as a row, and has no header below it.
    padded_title: int | None = None
    # A grid may have titles and a header. Columns have fixed names. Each object brings its own.
    layout: Literal["grid", "columns", "objects"] = "grid"
    line_name: str = "line"  # what `lines` counts, for messages

    def __post_init__(self) -> None:
        if not len(self.lines) or not self.columns:
            raise InputError(
                f"{self.path} holds no rows. Give a table with a row for each example."
            )

    @functools.cached_property
    def titles(self) -> list[str]:
        """A column without a name goes by its number, from 0. A second `age` becomes `age.1`."""
        names = self.names or [""] * len(self.columns)
        titles, given, used = [], {*map(fold, names)}, set[str]()
        for number, name in enumerate(names):
            title = first = name or (f"Unnamed: {number}" if str(number) in names else str(number))
            copy = 0
            while fold(title) in used or (copy and fold(title) in given):
                copy += 1
                title = f"{first}.{copy}"
            titles.append(title)
            used.add(fold(title))
        return titles

    def find(self, setting: str, name: str) -> int:
        folded, count = [fold(title) for title in self.titles], len(self.columns)
        if fold(name) in folded:
            return folded.index(fold(name))
        if name.strip().removeprefix("-").isdecimal() and -count <= int(name) < count:
            return int(name) % count
        known = (
            f"one of: {', '.join(self.names[:40])[:500]}"
            if self.names
            else f"0 to {count - 1}, or if it has a header, --header"
        )
        raise InputError(f"{setting} names no column of {self.path}. Use {known}.")

    def place_of(self, other: "Sheet", index: int) -> int | None:
        """Where this sheet has one of the `other`'s columns: by its name, or else by its place."""
        if self.names and other.names:
            return {fold(title): place for place, title in enumerate(self.titles)}.get(
                fold(other.titles[index])
            )
        return index if len(self.columns) == len(other.columns) else None

    def refuse(self, index: int, marked: np.ndarray, fault: str) -> None:
        """Raises for the first row with a marked cell."""
        if marked.any():
            row = self.columns[index].first_row(marked)
            place = f"{self.path}, {self.line_name} {self.lines[row]},"
            raise InputError(
                f"{place} has '{self.columns[index].at(row)[:60]}' in column "
                f"'{self.titles[index]}', {fault}"
            )

    def numbers(self, index: int) -> np.ndarray:
        """A value for each row, or NaN where it is missing."""
        column = self.columns[index]
        if self.notation and not (column.is_typed or self.decimal):
            values = self._numbers_alone(index, self.notation)
        else:
            values = column.numbers(
                "point" if column.is_typed else self.decimal or self._mark(index)
            )
        fix = "Correct it, or make the column a category in a schema."
        self.refuse(
            index,
            np.isnan(values) & ~column.is_missing,
            f"which is not a number like the others. {fix}",
        )
        return values[column.codes]

    def years(self, index: int) -> np.ndarray:
        column = self.columns[index]
        readings = self._years_alone(column, self.notation) if self.notation else column.years()
        if len(readings) > 1 and self.learnt and self.learnt.order and not self.notation:
            readings = self._years_alone(column, self.learnt)
        first, *others = (np.fmax(one, column.month_years) for one in readings)
        fix = "Write dates as YYYY-MM-DD, or make the column a category in a schema."
        self.refuse(
            index,
            np.isnan(first) & ~column.is_missing,
            f"which is not a date like the others. {fix}",
        )
        for other in others:
            self.refuse(
                index,
                (first != other) & ~column.is_missing,
                f"where day and month are ambiguous. {fix}",
            )
        return first[column.codes]

    def order_of(self, dates: Iterable[int]) -> str | None:
        """Whether those columns' cells prove that the "day" or the "month" is first."""
        orders = set()
        for index in dates:
            day, month = ~np.isnan(self.columns[index].swappable_years)
            proofs = {"day": day & ~month, "month": month & ~day}
            orders |= {order for order, cells in proofs.items() if cells.any()}
        return orders.pop() if len(orders) == 1 else None

    def hours(self, index: int) -> np.ndarray:
        """For a column of times of day."""
        column = self.columns[index]
        fix = "Write it like 14:35, or make the column a category in a schema."
        self.refuse(index, ~column.is_time & ~column.is_missing, f"which is no time of day. {fix}")
        return column.hours()[column.codes]

    def values(self, index: int, kind: str) -> np.ndarray:
        """Of a column of numbers or of dates."""
        return self.years(index) if kind == "date" else self.numbers(index)

    def _numbers_alone(self, index: int, notation: Notation) -> np.ndarray:
        column = self.columns[index]
        if notation.mark is None:
            marks = "," if notation.assumes_points else "[.,]"
            unclear = column.fits["point"] & column.fits["comma"] & column.holds(marks)
            self.refuse(
                index,
                unclear,
                "whose decimal mark is ambiguous. Give --decimal=point or --decimal=comma.",
            )
        usual, other = ("comma", "point") if notation.mark == "comma" else ("point", "comma")
        if (column.fits[usual] == column.is_number).all():
            return column.numbers(usual)
        return np.where(column.fits[usual], column.numbers(usual), column.numbers(other))

    @staticmethod
    def _years_alone(column: Column, notation: Notation) -> list[np.ndarray]:
        """One reading, or two if there is no verdict."""
        day, month = column.swappable_years
        orders = {
            "day": [(day, month)],
            "month": [(month, day)],
            None: [(day, month), (month, day)],
        }[notation.order]
        return [
            np.fmax(column.plain_years, np.where(np.isnan(usual), other, usual))
            for usual, other in orders
        ]

    def _mark(self, index: int) -> str:
        """By the column's own cells, or for one of 1,234 and 5,678, by the other columns'."""
        column = self.columns[index]
        unclear = column.fits["point"] & column.fits["comma"] & column.holds("[.,]")
        own = column.proven_marks[:1]
        if not unclear.any():
            return (*own, "point")[0]
        marks, has_commas = set(own) or self.marks, (unclear & column.holds(",")).any()
        if marks <= {"point"} and (marks or self.usually_points) and not has_commas:
            return "point"
        has_points = (unclear & column.holds("[.]")).any()
        if not marks and not has_points and self.learnt and self.learnt.mark == "comma":
            return "comma"
        # One odd cell must not multiply all the others by a thousand.
        if len(marks) != 1 or (
            own
            and column.share(column.fits["point"] ^ column.fits["comma"])
            < column.share(unclear) / 20
        ):
            self.refuse(
                index,
                unclear,
                "whose decimal mark is ambiguous. Give --decimal=point or --decimal=comma.",
            )
        return next(iter(marks))

    @functools.cached_property
    def marks(self) -> set[str]:
        """The decimal marks that are stated, or that its columns of numbers prove."""
        written = (x for x in self.columns if not x.is_typed and x.share(x.is_number) == 1)
        return (
            {self.decimal}
            if self.decimal
            else {mark for column in written for mark in column.proven_marks}
        )


def check_shape(path: Path, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS or rows * columns > MOST_CELLS:
        raise InputError(
            f"{path} is past the limit of {MOST_COLUMNS:,} columns or {MOST_CELLS:,} cells. "
            "Use a subset, or save its numbers as a folder of .npy files."
        )


def gather_columns(
    path: Path, rows: Iterable[tuple[int, Sequence[str]]], width: int
) -> tuple[list[Column], np.ndarray]:
    """From each row's line and cells. Only a few rows at a time are held as Python objects."""
    check_shape(path, 0, width)
    parts, lines, cells = list[pa.Array](), list[int](), list[str]()
    for line, row in rows:
        lines.append(line)
        cells += row
        if len(cells) >= _CELLS_AT_ONCE:
            parts.append(pa.array(cells, pa.large_string()))
            cells.clear()
            check_shape(path, len(lines), width)
    parts.append(pa.array(cells, pa.large_string()))

    def column(index: int) -> Column:
        return Column(
            pa.chunked_array([part.take(np.arange(index, len(part), width)) for part in parts])
        )

    return [column(index) for index in range(width)], np.array(lines)
