"""A column that stays on disk, and is read a few rows at a time."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdp.data.limits import check_size


@dataclasses.dataclass(frozen=True, eq=False)
class DiskColumn:
    """Indexing its first axis gives an array.

    `np.asarray` reads all of it, if that fits the limit.
    """

    read: Callable[[np.ndarray], np.ndarray]  # of one or more row numbers
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        values = self.read(rows.ravel()) if rows.size else np.empty(0)
        return values.astype(self.dtype, copy=False).reshape(rows.shape + self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        check_size(
            "The data, which this command must hold in memory,",
            math.prod(self.shape) * self.dtype.itemsize,
        )
        return np.asarray(self[:], dtype)


def select(column: Any, rows: np.ndarray) -> Any:
    """`column[rows]`, which stays on disk if `column` does."""
    if not isinstance(column, DiskColumn):
        return column[rows]
    return DiskColumn(
        lambda chosen: column.read(rows[chosen]), (len(rows), *column.shape[1:]), column.dtype
    )


def mapped(column: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
    """`change(column)`, which stays on disk if `column` does. It must keep the shape and type."""
    if isinstance(column, DiskColumn):
        return dataclasses.replace(column, read=lambda rows: change(column.read(rows)))
    return change(column)
