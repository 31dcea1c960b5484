"""A table's cells as they were written, and where each came from."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from jaxdp.data.identity import fold
from jaxdp.data.tables.cells import Column
from jaxdp.errors import InputError

PARQUET = (".parquet", ".pq")
MOST_COLUMNS, MOST_CELLS = 4096, 2 * 10**8
_CELLS_AT_ONCE = 2**17


@dataclasses.dataclass(frozen=True)
class Sheet:
    path: Path
    names: list[str] | None  # None for a file with no header
    columns: list[Column]
    lines: np.ndarray  # each row's line in the file, or its number from 1
    decimal: str | None = None  # the mark, if it is known
    notes: tuple[str, ...] = ()
    usually_points: bool = True

    def __post_init__(self) -> None:
        if not len(self.lines) or not self.columns:
            raise InputError(f"{self.path} holds no rows. Give a table with a row for each example.")
        folded = [fold(name) for name in self.titles]
        if len(set(folded)) < len(folded):
            twice = next(name for name in folded if folded.count(name) > 1)
            raise InputError(f"{self.path} has two columns named '{twice}'. Rename one.")

    @functools.cached_property
    def titles(self) -> list[str]:
        """A column without a name goes by its number, from 0."""
        names = self.names or [""] * len(self.columns)
        return [name or f"{'Unnamed: ' * (str(number) in names)}{number}" for number, name in enumerate(names)]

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

    def refuse(self, index: int, marked: np.ndarray, fault: str) -> None:
        """Raises for the first row with a marked cell."""
        if marked.any():
            row = self.columns[index].first_row(marked)
            place = f"{self.path}, {'row' if self.path.suffix.lower() in PARQUET else 'line'} {self.lines[row]},"
            raise InputError(
                f"{place} has '{self.columns[index].at(row)[:60]}' in column '{self.titles[index]}', {fault}"
            )

    def numbers(self, index: int) -> np.ndarray:
        """A value for each row, or NaN where it is missing."""
        column = self.columns[index]
        values = column.numbers("point" if column.is_typed else self.decimal or self._mark(index))
        fix = "Correct it, or make the column a category with schema=FILE."
        self.refuse(index, np.isnan(values) & ~column.is_missing, f"which is not a number like the others. {fix}")
        return values[column.codes]

    def years(self, index: int) -> np.ndarray:
        column = self.columns[index]
        first, *others = column.years()
        fix = "Write dates as YYYY-MM-DD, or make the column a category with schema=FILE."
        self.refuse(index, np.isnan(first) & ~column.is_missing, f"which is not a date like the others. {fix}")
        for other in others:
            self.refuse(index, (first != other) & ~column.is_missing, f"where day and month are ambiguous. {fix}")
        return first[column.codes]

    def _mark(self, index: int) -> str:
        """By the column's own cells, or for one of 1,234 and 5,678, by the other columns'."""
        column = self.columns[index]
        unclear, own = column.fits["point"] & column.fits["comma"] & column.holds("[.,]"), column.proven_marks[:1]
        if not unclear.any():
            return (*own, "point")[0]
        marks, has_commas = set(own) or self.marks, (unclear & column.holds(",")).any()
        if marks <= {"point"} and (marks or self.usually_points) and not has_commas:
            return "point"
        # One odd cell must not multiply all the others by a thousand.
        if len(marks) != 1 or (
            own and column.share(column.fits["point"] ^ column.fits["comma"]) < column.share(unclear) / 20
        ):
            self.refuse(index, unclear, "whose decimal mark is ambiguous. Give decimal=point or decimal=comma.")
        return next(iter(marks))

    @functools.cached_property
    def marks(self) -> set[str]:
        """The decimal marks that are stated, or that its columns of numbers prove."""
        written = (x for x in self.columns if not x.is_typed and x.share(x.is_number) == 1)
        return {self.decimal} if self.decimal else {mark for column in written for mark in column.proven_marks}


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
        return Column(pa.chunked_array([part.take(np.arange(index, len(part), width)) for part in parts]))

    return [column(index) for index in range(width)], np.array(lines)
