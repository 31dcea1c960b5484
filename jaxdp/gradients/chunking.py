"""Runs a batched function over a few examples at a time, to bound its working memory."""

from collections.abc import Callable
from typing import Any

import jax


def working_elements() -> int:
    """How many numbers one chunk may hold: a CPU wants its cache, an accelerator wide kernels."""
    return 2**21 if jax.default_backend() == "cpu" else 2**26


def map_chunks(function: Callable[[Any], Any], batch: Any, elements_per_example: int) -> Any:
    """`function(batch)`, for a function that treats each row of `batch` on its own."""
    size = len(jax.tree.leaves(batch)[0])
    limit = max(1, working_elements() // max(1, elements_per_example))
    if limit >= size:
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
