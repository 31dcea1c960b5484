"""A test file declares other people.

This looks for signs that it holds the training people instead.
"""

import math

import numpy as np

from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.identity import row_digests
from jaxdp.errors import InputError

_ROWS_AT_ONCE = 4096
_MOST_EXCESS = 0.25


def check_other_people(source: str, dataset: Dataset) -> tuple[str, ...]:
    """Gives a note for the owner on rows that both splits hold, or raises if chance cannot explain
    them.

    A fresh row equals some training row about as often as a training row equals another (Good
    1953).
    """
    train, test = _digests(dataset.train), _digests(dataset.held_out)
    shared, counts = int(np.isin(test, train).sum()), np.unique(train, return_counts=True)[1]
    excess = shared / len(test) - counts[counts > 1].sum() / len(train)
    is_same = len(train) == len(test) and np.array_equal(np.sort(train), np.sort(test))
    if is_same or excess > min(_MOST_EXCESS + 2 / math.sqrt(len(test)), 0.9):
        raise InputError(
            f"{source}: {shared:,} of the {len(test):,} test rows are training rows, so ε would "
            "not hold for them. "
            "Give test rows of other people."
        )
    note = (
        f"The training rows also hold {shared:,} of the test rows. "
        "If both are one person's, ε is for only one of them."
    )
    return (note,) if shared else ()


def _digests(split: Split) -> np.ndarray:
    starts = range(0, len(split.labels), _ROWS_AT_ONCE)
    return np.concatenate(
        [row_digests(*(column[n : n + _ROWS_AT_ONCE] for column in split)) for n in starts]
    )
