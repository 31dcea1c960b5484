"""How a reader of private rows learns what nobody declared: from noisy counts, and from nothing
else.

A reader that is given no census reads its facts exactly, and they are then public.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxdp.errors import InputError

_CLEAR = 4  # standard deviations: noise alone passes it once in 30,000 counts


class Tally(NamedTuple):
    counts: np.ndarray
    stddev: float

    @property
    def is_clear(self) -> np.ndarray:
        """Which counts stand out from the noise."""
        return self.counts > _CLEAR * self.stddev


class Census(Protocol):
    """A unit is what the guarantee hides: a row, a row with its copies, or a user.

    A `share` is of the budget.
    """

    count: int  # of the units
    is_count_public: bool
    holds_out_public_rows: bool  # whether the user has declared the held-out rows public
    random: np.random.Generator

    def open(self, units: int, precision: float, finer: Sequence[float] = ()) -> None:
        """Counts the units.

        Then it sets aside a budget that would give one tally a noise of `count / precision`.
        It aims at the first of the `finer` precisions that its largest budget `reaches`.
        """

    def stddev(self, share: float, norm: float = 1) -> float:
        """The noise of such a tally."""

    def tally(self, counts: np.ndarray, share: float, norm: float = 1) -> Tally:
        """`counts` with noise. What one unit adds to them has at most this L2 `norm`."""

    def select(self, weights: Mapping[str, float], share: float, most: int = 1) -> list[str]:
        """The names that many units hold, the commonest first.

        A unit with k ≤ `most` names adds 1/√k to each.
        """

    def coins(self, units: int, share: float) -> np.ndarray:
        """Marks about that share of the units, in secret, whatever they hold."""


class UnlearntError(InputError):
    """A table has too few rows to learn a fact from.

    A `flag` that declares it is simpler than a schema. `draft` is a schema from the table's exact
    cells, for the owner, and `caution` says what it would give away.
    """

    def __init__(
        self, cause: str, flag: str | None, draft: dict[str, Any], caution: str = ""
    ) -> None:
        self.cause, self.flag, self.draft = cause, flag, draft
        self.advice = (f" Give {flag}, or a schema." if flag else "") + caution
        super().__init__(f"{cause}{self.advice} Declare the columns with --schema=FILE.")


def reaches(count: int, stddev: float, precision: float) -> bool:
    """Whether that noise is near enough to what the precision asks for."""
    return count / stddev >= 0.8 * precision


def number_units(owners: np.ndarray) -> np.ndarray:
    """Each row's unit, numbered from 0 in the order of their first rows."""
    _, first, units = np.unique(owners, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[units]


def speakers(census: Census, units: np.ndarray) -> np.ndarray:
    """One random row of each unit, to vote for it."""
    if units.max() + 1 == len(units):
        return np.arange(len(units))
    order = census.random.permutation(len(units))
    return order[np.unique(units[order], return_index=True)[1]]


def hold_out_by_coins(source: str, census: Census, units: np.ndarray, share: float) -> np.ndarray:
    unseen = census.coins(int(units.max()) + 1, share)[units]
    if unseen.all() or not unseen.any():
        raise InputError(
            f"{source} has too few rows or users to hold some out. "
            "Give more, or give --test_data=FILE."
        )
    return unseen
