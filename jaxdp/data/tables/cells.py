"""What a column's cells mean: a number, a date, a category, or nothing."""

import contextlib
import datetime
import functools
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdp.data.identity import fold

BLANKS = ("", "?", "na", "n/a", "#n/a", "nan", "null")
CELL_KINDS = ("number", "date", "category", "time", "text")
_MOSTLY = 0.8  # of a column's values make its type, and the rest are then errors
_NO_VALUE = (*BLANKS, "none", "-", ".")  # which can still name a class
_NUMBER = r"^[+-]?(((\d+|[1-9]\d{0,2}([G '’]\d{3})+)(D\d*)?|D\d+)(e[+-]?\d{1,3})?|inf|infinity)$"
# The decimal one, and the one between thousands.
_MARKS = {"point": (".", ","), "comma": (",", ".")}
_DATE = r"(\d{1,4}[-/. ]+(\d\d?|[a-z]{3,9})|[a-z]{3,9}[. ]+\d\d?)[-/., ]+\d{1,4}"
_TIME = r"[t ]\d\d?:\d\d[0-9:. apmz+-]*$"
_MONTH = r"^(?P<year>(?:19|20)\d\d)[-/](?P<month>0[1-9]|1[0-2])$"
_CLOCK = r"(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::[0-9.]+)? ?(?P<half>[ap]?)"
_DAY_FIRST = ("%d %m %Y", "%d %m %y")
_ORDERS = ("%Y %m %d", *_DAY_FIRST, "%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_MONTH_FIRST = ("%m %d %Y", "%m %d %y")


class Column:
    """Each distinct cell is kept, and read, once.

    Its arrays have an entry for each, and `codes` one for each row.
    """

    dtype: pa.DataType = pa.large_string()  # that its cells had in the file

    def __init__(self, cells: pa.Array | pa.ChunkedArray) -> None:
        coded = pc.dictionary_encode(cells)
        coded = coded.combine_chunks() if isinstance(coded, pa.ChunkedArray) else coded
        self.cells, self.codes = coded.dictionary, coded.indices.to_numpy()

    @classmethod
    def of(cls, cells: Sequence[str]) -> "Column":
        return cls(pa.array(cells, pa.large_string()))

    @property
    def is_typed(self) -> bool:
        return self.dtype not in (pa.string(), pa.large_string())

    def at(self, row: int) -> str:
        return self.cells[self.codes[row]].as_py().strip()

    def first_row(self, marked: np.ndarray) -> int:
        return int(marked[self.codes].argmax())

    def share(self, marked: np.ndarray) -> float:
        """Of the rows that hold a value."""
        return float(marked[self.codes].sum() / max((~self.is_missing)[self.codes].sum(), 1))

    @functools.cached_property
    def folded(self) -> pa.Array:
        cells = pc.utf8_trim_whitespace(pc.utf8_lower(pc.utf8_normalize(self.cells, "NFKC")))
        return pc.replace_substring_regex(cells, r"\s\s+|[\t\r\n]", " ")

    @functools.cached_property
    def is_missing(self) -> np.ndarray:
        return _flags(pc.is_in(self.folded, pa.array(_NO_VALUE)))

    @functools.cached_property
    def _bare(self) -> pa.Array:
        signed = pc.replace_substring_regex(
            pc.replace_substring(self.folded, "−", "-"), r"^\((.*)\)$", r"-\1"
        )
        return pc.replace_substring_regex(signed, r" ?[$€£¥] ?| ?%$", "")

    @functools.cached_property
    def fits(self) -> dict[str, np.ndarray]:
        """Which cells are numbers, for each decimal mark."""
        patterns = {
            name: _NUMBER.replace("D", f"[{mark}]").replace("G", other)
            for name, (mark, other) in _MARKS.items()
        }
        return {
            name: _flags(pc.match_substring_regex(self._bare, pattern))
            for name, pattern in patterns.items()
        }

    @functools.cached_property
    def is_number(self) -> np.ndarray:
        return self.fits["point"] | self.fits["comma"]

    @property
    def proven_marks(self) -> list[str]:
        """The decimal marks that some cell needs, the commonest first."""
        needs = {
            name: (self.fits[name] & ~self.fits[other]).sum()
            for name, other in zip(_MARKS, reversed(_MARKS), strict=True)
        }
        return sorted((name for name in needs if needs[name]), key=lambda name: -needs[name])

    def holds(self, pattern: str) -> np.ndarray:
        return _flags(pc.match_substring_regex(self.folded, pattern))

    def numbers(self, decimal: str) -> np.ndarray:
        """NaN for a cell that is none."""
        mark, other = _MARKS[decimal]
        cells = pc.replace_substring_regex(
            pc.if_else(self.fits[decimal], self._bare, "nan"), f"[{other} '’]|^[+]", ""
        )
        values = pc.cast(pc.replace_substring(cells, mark, "."), pa.float64()).to_numpy()
        return values / np.where(self.holds(r"%\)?$"), 100, 1)

    @functools.cached_property
    def is_date(self) -> np.ndarray:
        return self.holds(f"^{_DATE}($|{_TIME})") & ~self.is_number

    @functools.cached_property
    def month_years(self) -> np.ndarray:
        """For a month, such as 2024-03, its first day as a year. NaN for the rest."""
        year, month = map(_as_floats, pc.extract_regex(self.folded, _MONTH).flatten())
        return year + (month - 1) / 12

    @functools.cached_property
    def is_time(self) -> np.ndarray:
        return self.holds(f"^{_CLOCK}[.m]*$")

    def hours(self) -> np.ndarray:
        """The time of day, alone or after a date, as it is written. NaN for a cell with none."""
        hour, minute, half = pc.extract_regex(self.folded, f"(?:^|[t ]){_CLOCK}").flatten()
        hours = _as_floats(hour)
        for letter, start in ("a", 0), ("p", 12):
            is_marked = _flags(pc.equal(half, letter).fill_null(False))
            hours = np.where(is_marked, hours % 12 + start, hours)
        return hours + _as_floats(minute) / 60

    def kinds(self, encoding: int) -> np.ndarray:
        """Each cell's place in `CELL_KINDS`, or -1 if it is missing."""
        if encoding == 1:
            return np.select([self.is_missing, self.is_number, self.is_date], [-1, 0, 1], 2)
        is_date = self.is_date | ~np.isnan(self.month_years)
        is_text = self.holds(r"\S+ \S+ \S+ \S")  # of four words or more
        return np.select(
            [self.is_missing, self.is_number, is_date, self.is_time, is_text], [-1, 0, 1, 3, 4], 2
        )

    @functools.cached_property
    def _days(self) -> "Column":
        return Column(
            pc.replace_substring_regex(pc.if_else(self.is_date, self.folded, ""), _TIME, "")
        )

    def _years_in(self, orders: Sequence[str]) -> np.ndarray:
        """Each cell by itself, in the first of the orders that reads it."""
        readings = ((_year(day, order) for order in orders) for day in self._days.cells.to_pylist())
        return np.array(
            [next((x for x in years if not np.isnan(x)), np.nan) for years in readings]
        )[self._days.codes]

    @functools.cached_property
    def swappable_years(self) -> np.ndarray:
        """For dates like 01/02/2024: a row of years with the day first, and a row with the month
        first.
        """
        years = np.array([self._years_in(_DAY_FIRST), self._years_in(_MONTH_FIRST)])
        return np.where(self.holds(r"^\d+\."), np.nan, years)  # dots always start with the day

    @functools.cached_property
    def plain_years(self) -> np.ndarray:
        """For the dates that are not swappable."""
        return np.where(np.isnan(self.swappable_years).all(axis=0), self._years_in(_ORDERS), np.nan)

    def years(self) -> list[np.ndarray]:
        """The dates as years, in each order of day, month and year that reads the most of them.

        NaN for the rest.
        """
        days, written = self._days, self._days.cells.to_pylist()
        # Dots always start with the day.
        orders = _ORDERS + _MONTH_FIRST * (not days.holds(r"^\d+\.").any())
        readings = [np.array([_year(day, order) for day in written]) for order in orders]
        fewest = min(np.isnan(reading).sum() for reading in readings)
        best = {
            reading.tobytes(): reading for reading in readings if np.isnan(reading).sum() == fewest
        }
        return [reading[days.codes] for reading in best.values()]


def key_of(cell: str) -> str:
    """For a class or a user. 1, 1.0 and 1,0 are one, and so are two that differ by a last full
    stop, as UCI's do.
    """
    text = fold(cell)
    if whole := re.fullmatch(r"([+-]?\d{1,18})([.,]0{1,2})?", text):
        return str(int(whole[1]))
    return text.replace(",", ".") if re.fullmatch(r"-?\d+,\d+", text) else text.removesuffix(".")


def kind_of_column(counts: np.ndarray) -> str:
    """From the number of its cells of each kind. A category is what every cell can be."""
    cells = dict(zip(CELL_KINDS, counts, strict=False))
    for kind in "number", "date", "time":
        if cells.get(kind, 0) > _MOSTLY * counts.sum():
            return kind
    return "text" if cells.get("text", 0) > counts.sum() / 2 else "category"


def _as_floats(digits: pa.Array) -> np.ndarray:
    return pc.cast(digits, pa.float64()).fill_null(np.nan).to_numpy()


def _flags(found: pa.Array) -> np.ndarray:
    return found.to_numpy(zero_copy_only=False)


def _year(day: str, order: str) -> float:
    with contextlib.suppress(ValueError):
        date = datetime.datetime.strptime(re.sub(r"[-/., ]+", " ", day), order).timetuple()
        return date.tm_year + (date.tm_yday - 1) / 366
    return np.nan
