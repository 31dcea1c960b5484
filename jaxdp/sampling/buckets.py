"""Cuts a draw into microbatches: equal ones, or by each row's own length, so that short rows skip
their padding.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdp.errors import InputError
from jaxdp.sampling.batches import Reader
from jaxdp.sampling.prefetch import Request

SHORTEST_EDGE = 16


def cut_batch(
    indices: np.ndarray, size: int, buckets: "Buckets | None" = None, even: bool = False
) -> list[Request]:
    """Microbatches of `size` rows.

    Each is filled in turn, or if `even`, they share the examples equally.

    An empty draw still gets one, since its step must add noise.
    """
    if buckets:
        return buckets.microbatches(indices)
    starts = range(0, max(len(indices), 1), size)
    parts = (
        np.array_split(indices, len(starts))
        if even
        else [indices[start : start + size] for start in starts]
    )
    return [(part, size) for part in parts]


def with_room(expected: float) -> int:
    """Enough rows for most Poisson draws."""
    return math.ceil(expected + 1.5 * math.sqrt(expected))


def edges_for(lengths: np.ndarray, width: int) -> np.ndarray:
    """The least of 16, 32, 48, 64, 96, 128, 192 and so on that holds each length, and at most
    `width`.
    """
    powers = SHORTEST_EDGE * 2 ** np.arange(width.bit_length())
    ladder = np.sort([*powers, *powers[1:] * 3 // 2])
    return np.minimum(ladder[np.searchsorted(ladder, lengths)], width)


class Buckets:
    """Guarantee: the length that a row is padded to follows from its own length, and from no other
    row's.

    So does its gradient, and its margin for rounding. Other rows change only how much padding goes
    with it.
    """

    def __init__(self, data: Any, lengths: Any, size: int, batch_size: float) -> None:
        columns, lengths = jax.tree.leaves(data), np.asarray(lengths)
        shapes = {
            column.shape[:2]
            for column in columns
            if isinstance(column, np.ndarray) and column.ndim > 1
        }
        if len(shapes) != 1 or not all(isinstance(column, np.ndarray) for column in columns):
            raise InputError(
                "With lengths, the data must be NumPy arrays, and those with a second axis must "
                "share its length."
            )
        ((count, width),) = shapes
        if (
            lengths.shape != (count,)
            or lengths.dtype.kind not in "iu"
            or not 0 <= lengths.min() <= lengths.max() <= width
        ):
            raise InputError(
                f"lengths must hold a whole number from 0 to {width:,} for each of "
                f"the {count:,} rows."
            )
        self._data, self._edges = data, edges_for(lengths, width)
        edges, counts = np.unique(self._edges, return_counts=True)
        # A step's first microbatch is compiled apart from the others, so it should nearly always be
        # of one bucket.
        order = np.argsort(-counts)
        self._sizes = {
            int(edges[i]): min(size, with_room(batch_size * counts[i] / count)) for i in order
        }

    def microbatches(self, indices: np.ndarray) -> list[Request]:
        sorted_out = [
            (indices[self._edges[indices] == edge], size) for edge, size in self._sizes.items()
        ]
        filled = [(own, size) for own, size in sorted_out if len(own)] or sorted_out[:1]
        return [microbatch for own, size in filled for microbatch in cut_batch(own, size)]

    def reader(self, open_reader: Callable[[Any], Reader]) -> Reader:
        """For the microbatches. It cuts the arrays' second axis at their bucket's edge."""
        readers = {edge: open_reader(self._cut(edge)) for edge in self._sizes}

        def read(indices: np.ndarray, rows: int) -> Any:
            return readers[self._edges[indices[0]] if len(indices) else next(iter(readers))](
                indices, rows
            )

        return read

    def _cut(self, edge: int) -> Any:
        return jax.tree.map(
            lambda column: column[:, :edge] if column.ndim > 1 else column, self._data
        )
