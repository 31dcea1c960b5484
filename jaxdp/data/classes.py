"""A private data set's classes: those that many rows hold, and one "other" for the rest if they too
are many.
"""

import collections
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxdp.data.census import Census
from jaxdp.data.identity import fold
from jaxdp.errors import InputError

OTHER = "other"
# A tally this precise finds a class of about a twentieth of the rows.
PRECISION = 160
_MOST_UNNAMED = 0.2  # of the rows. Past it, a model would mostly learn to answer "other".
_REST_SHARE = 0.2


class Found(NamedTuple):
    names: tuple[str, ...]  # in order
    has_rest: bool  # whether rows with other labels stand out from the noise
    is_complete: bool  # whether those rows are few

    @property
    def classes(self) -> tuple[str, ...] | None:
        """None if they would make no useful task."""
        needs_other = self.has_rest and OTHER not in map(fold, self.names)
        classes = (*self.names, OTHER) if needs_other else self.names
        return classes if self.is_complete and len(classes) > 1 else None


def find_classes(
    census: Census, labels: Iterable[str], key: Callable[[str], str], share: float
) -> Found:
    """`labels` has one for each unit.

    Those with one `key` are one class, in the spelling that most of them use.
    """
    counts = collections.Counter(labels)
    names: dict[str, str] = {}
    for spelling in census.select(counts, share * (1 - _REST_SHARE)):
        names.setdefault(key(spelling), spelling)
    rest = sum(count for label, count in counts.items() if key(label) not in names)
    has_rest, is_few = count_rest(census, rest, share * _REST_SHARE)
    return Found(tuple(names[one] for one in in_order(names)), has_rest, is_few and bool(names))


def count_rest(census: Census, rest: int, share: float) -> tuple[bool, bool]:
    """Whether the units that are in no class stand out from the noise, and whether they are few."""
    tally = census.tally(np.array(rest), share)
    return bool(tally.is_clear), bool(tally.counts < _MOST_UNNAMED * census.count)


def in_order(keys: Iterable[str]) -> list[str]:
    """Whole numbers by their value, and then words."""
    return sorted(
        keys, key=lambda key: (0, int(key), "") if re.fullmatch(r"-?\d{1,18}", key) else (1, 0, key)
    )


def declared_classes(listed: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in listed.split(","))
    if not all(names) or not 2 <= len({*map(fold, names)}) == len(names):
        raise InputError(
            f"--classes={listed} is no list of two or more distinct classes. "
            "Write it like --classes=cat,dog."
        )
    return names


def note_on_rare(rare: int, classes: Sequence[str] | None, fix: str) -> tuple[str, ...]:
    """For the owner."""
    fate = (
        f"share the class '{OTHER}'" if OTHER in map(fold, classes or ()) else "are not learnt from"
    )
    return (
        (f"Rows whose label is too rare to publish ({rare:,} here) {fate}. {fix}",) if rare else ()
    )
