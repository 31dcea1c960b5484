"""Copies chosen rows out of a column."""

from typing import Any

import jax
import numpy as np

_ALIGNMENT = 64


def is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def gather(column: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`column[indices]` for indices in range, at an address that XLA on a CPU can use without a
    second copy.
    """
    # `take` would copy the whole column.
    if not column.flags.c_contiguous or column.dtype.hasobject:
        return column[indices]
    size = indices.size * column[:1].nbytes
    room = np.empty(size + _ALIGNMENT, np.uint8)
    batch = (
        room[-room.ctypes.data % _ALIGNMENT :][:size]
        .view(column.dtype)
        .reshape(indices.shape + column.shape[1:])
    )
    return column.take(indices, axis=0, out=batch, mode="clip")  # the default mode writes twice
