"""The column of `--group`, whose values each get results of their own."""

import collections
from collections.abc import Sequence

import numpy as np

from jaxdp.data.census import Census
from jaxdp.data.classes import in_order
from jaxdp.data.tables.cells import BLANKS, Column, key_of
from jaxdp.data.tables.labels import spellings_of
from jaxdp.data.tables.sheet import Sheet
from jaxdp.errors import InputError

_MOST_GROUPS = 50
_MISSING, _REST = "(missing)", "(all others)"


def find_groups(
    sheet: Sheet, place: int, rows: np.ndarray, census: Census | None, share: float = 0
) -> tuple[str, ...]:
    """The column's common values among those rows. A census publishes no rare one."""
    column = sheet.columns[place]
    counts = collections.Counter(np.array(_spellings(column), object)[column.codes[rows]])
    common = census.select(counts, share) if census else [x for x, _ in counts.most_common()]
    names: dict[str, str] = {}
    for spelling in common:
        names.setdefault(key_of(spelling), spelling)
    if not names:
        raise InputError(
            f"No value in column '{sheet.titles[place]}' is common enough to publish. "
            "Give --group a column with few values, or list them with --schema=FILE."
        )
    return with_rest([names[key] for key in in_order(names)])


def with_rest(names: Sequence[str]) -> tuple[str, ...]:
    if len(names) > _MOST_GROUPS:
        raise InputError(
            f"--group would make over {_MOST_GROUPS} groups. "
            "Give it a column with fewer values, such as bands of age."
        )
    return *names, _REST


def groups_of_rows(sheet: Sheet, place: int, names: Sequence[str]) -> np.ndarray:
    """The last group takes the rows that are in no other."""
    column, rest = sheet.columns[place], len(names) - 1
    # A schema may list values that differ only in letter case.
    exact = {name.strip(): number for number, name in enumerate(names)}
    numbers = {key_of(name): number for number, name in enumerate(names)}
    found = [
        exact.get(cell.strip(), numbers.get(key_of(name), rest))
        for cell, name in zip(column.cells.to_pylist(), _spellings(column), strict=True)
    ]
    return np.array(found, np.int32)[column.codes]


def _spellings(column: Column) -> list[str]:
    return [_MISSING if key_of(name) in BLANKS else name for name in spellings_of(column)]
