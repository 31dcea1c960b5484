"""Runs a batched function over a few examples at a time, to bound its working memory."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdp.devices.mesh import count_devices

# How many numbers one chunk may hold: a CPU wants its cache, an accelerator wide kernels.
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 2**21, 2**26
# Each piece of a product goes through an accelerator's memory, so only a factor as wide as a
# vocabulary is cut. The margin for rounding grows with a piece's length times the number of
# positions.
_WIDEST_WHOLE, _PIECE_TIMES_POSITIONS, _SHORTEST_PIECE = 2**13, 2**17, 256


def working_elements() -> int:
    return _CPU_ELEMENTS if jax.default_backend() == "cpu" else _ACCELERATOR_ELEMENTS


def cut_into_pieces(positions: int, width: int) -> tuple[int, int]:
    """How many pieces an accelerator takes the products between a factor's positions in, and their
    length.
    """
    length = max(_SHORTEST_PIECE, _PIECE_TIMES_POSITIONS >> max(positions.bit_length() - 1, 0))
    return (1, width) if width <= max(length, _WIDEST_WHOLE) else (-(-width // length), length)


def map_chunks(function: Callable[[Any], Any], batch: Any, elements_per_example: int) -> Any:
    """`function(batch)`, for a function that treats each row of `batch` on its own."""
    devices, runs = _runs_of_chunks(batch, elements_per_example)
    if not runs:
        return function(batch)

    def join(x: jax.Array) -> jax.Array:
        return jax.lax.collapse(
            x.reshape(len(x), devices, x.shape[1] // devices, *x.shape[2:]).swapaxes(0, 1), 1, 3
        )

    parts = [jax.tree.map(join, jax.lax.map(function, chunks)) for chunks in runs]
    return jax.tree.map(lambda *own: jax.lax.collapse(jnp.concatenate(own, 1), 0, 2), *parts)


def sum_chunks(
    function: Callable[[Any], jax.Array], batch: Any, elements_per_example: int
) -> jax.Array:
    """`function(batch)`, for a function that adds up something of each row."""
    _, runs = _runs_of_chunks(batch, elements_per_example)
    if not runs:
        return function(batch)
    total = jnp.zeros_like(
        jax.eval_shape(function, jax.tree.map(lambda chunks: chunks[0], runs[0]))
    )
    for chunks in runs:
        total, _ = jax.lax.scan(
            lambda so_far, chunk: (so_far + function(chunk), None), total, chunks
        )
    return total


def _runs_of_chunks(batch: Any, elements_per_example: int) -> tuple[int, list[Any]]:
    """The number of devices, and stacks of equal chunks: none if the batch is best taken whole.

    A chunk takes as many rows from each device, so that no row has to move.
    """
    first = jax.tree.leaves(batch)[0]
    devices = math.gcd(len(first), count_devices(first))
    size, limit = len(first) // devices, max(1, working_elements() // max(1, elements_per_example))
    if 3 * limit >= 2 * size:  # too few chunks to repay the copies that a loop makes
        return devices, []
    # A chunk that divides the batch saves compiling the function again for the remainder.
    chunk = next((c for c in range(limit, limit // 2, -1) if size % c == 0), limit)

    def run(start: int, stop: int, rows: int) -> Any:
        def cut(x: jax.Array) -> jax.Array:
            chunks = x.reshape(devices, size, *x.shape[1:])[:, start:stop].reshape(
                devices, -1, rows, *x.shape[1:]
            )
            return jax.lax.collapse(chunks.swapaxes(0, 1), 1, 3)

        return jax.tree.map(cut, batch)

    whole = size - size % chunk
    return devices, [run(0, whole, chunk)] + (
        [run(whole, size, size - whole)] if whole < size else []
    )
