"""A vocabulary from private text: the words that many records or users hold (Gopi et al. 2020)."""

import collections
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxdp.data.census import Census
from jaxdp.data.records import Record
from jaxdp.errors import InputError

PRECISION = 20_000  # most of a language's words are rare
_MOST_WORDS, _MOST_WORDS_OF_A_UNIT = 2000, 64
_LEAST_KNOWN = 1 / 3  # of the text. Below it, a model would mostly learn to say "unknown".
_CHECK_SHARE = 0.05


def declared_words(public: Sequence[Record], words_in: Callable[[Record], list[str]]) -> list[str]:
    """The commonest words of a text, or the first of a list."""
    counts = collections.Counter(word for record in public for word in words_in(record))
    return [word for word, _ in counts.most_common(_MOST_WORDS)]


def select_words(
    source: str,
    census: Census,
    records: Sequence[Record],
    units: np.ndarray,
    words_in: Callable[[Record], list[str]],
) -> list[str]:
    order = np.argsort(units, kind="stable")
    rows_of_units = np.split(order, np.flatnonzero(np.diff(units[order])) + 1)

    def words_of(rows: np.ndarray) -> collections.Counter[str]:
        return collections.Counter(word for row in rows for word in words_in(records[row]))

    weights: dict[str, float] = collections.defaultdict(float)
    for rows in rows_of_units:
        own = words_of(rows).most_common(_MOST_WORDS_OF_A_UNIT)
        for word, _ in own:
            weights[word] += 1 / math.sqrt(len(own))
    found = census.select(weights, 1 - _CHECK_SHARE, _MOST_WORDS_OF_A_UNIT)[:_MOST_WORDS]
    chosen = set(found)
    known = sum(
        sum(count for word, count in own.items() if word in chosen) / max(own.total(), 1)
        for own in map(words_of, rows_of_units)
    )
    if (
        not found
        or census.tally(np.array(known), _CHECK_SHARE).counts < _LEAST_KNOWN * census.count
    ):
        raise InputError(
            f"{source} has too few records or users to learn a vocabulary from privately. "
            "Give --vocabulary=FILE of public text or words, or use --model=gpt, which reads bytes."
        )
    return found
