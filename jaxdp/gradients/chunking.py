"""Runs a batched function over a few examples at a time, to bound its working memory."""

from collections.abc import Callable
from typing import Any

import jax

# How many numbers one chunk may hold: a CPU wants its cache, an accelerator wide kernels.
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 2**21, 2**26


def working_elements() -> int:
    return _CPU_ELEMENTS if jax.default_backend() == "cpu" else _ACCELERATOR_ELEMENTS


def map_chunks(function: Callable[[Any], Any], batch: Any, elements_per_example: int) -> Any:
    """`function(batch)`, for a function that treats each row of `batch` on its own."""
    size = len(jax.tree.leaves(batch)[0])
    limit = max(1, working_elements() // max(1, elements_per_example))
    if 3 * limit >= 2 * size:  # too few chunks to repay the copies that a loop makes
        return function(batch)
    # A chunk that divides the batch saves compiling the function again for the remainder.
    chunk = next((c for c in range(limit, limit // 2, -1) if size % c == 0), limit)
    whole = size - size % chunk
    chunks = jax.tree.map(lambda x: x[:whole].reshape(-1, chunk, *x.shape[1:]), batch)
    result = jax.tree.map(lambda x: x.reshape(whole, *x.shape[2:]), jax.lax.map(function, chunks))
    if whole == size:
        return result
    rest = function(jax.tree.map(lambda x: x[whole:], batch))
    return jax.tree.map(lambda *parts: jax.numpy.concatenate(parts), result, rest)
