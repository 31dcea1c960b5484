"""The noise of runs that began in format 1, whose tails end early.

Such a run goes on with it. A step that it repeats after a checkpoint would be a second release
under other noise.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.transforms.box_muller import on_circle, polynomial, signed
from jaxdp.transforms.chacha import chacha
from jaxdp.transforms.gaussian import is_secure, subkey
from jaxdp.transforms.threefry import threefry

_ROOT_HALF_BITS = np.float32(math.sqrt(0.5)).view(np.int32)
_log1p_over_x = polynomial(lambda x: np.log1p(x) / x, 8, math.sqrt(0.5) - 1, math.sqrt(2) - 1)


def first_normals(key: jax.Array, step: jax.Array, like: Sequence[jax.Array]) -> list[jax.Array]:
    """In place of `standard_normals`."""
    draw, least = (_draw_securely, 2**18) if is_secure(key) else (_draw, 2**14)
    key, small = subkey(key, step, purpose=0), [leaf.size for leaf in like if leaf.size < least]
    pooled = iter(jnp.split(draw(key, 0, sum(small)), np.cumsum(small[:-1], dtype=int)))
    return [
        (next(pooled) if leaf.size < least else draw(key, index + 1, leaf.size)).reshape(leaf.shape)
        for index, leaf in enumerate(like)
    ]


@functools.partial(jax.jit, static_argnames="size")
def _draw(key: jax.Array, stream: int, size: int) -> jax.Array:
    pairs = (size + 1) // 2
    halves = _box_muller(
        *threefry(key, lax.iota(jnp.uint32, pairs), jnp.asarray(stream, jnp.uint32)), 0.5
    )
    run = 1024 if size % 2048 == 0 else pairs
    return jnp.stack([half.reshape(-1, run) for half in halves], axis=1).ravel()[:size]


@functools.partial(jax.jit, static_argnames="size")
def _draw_securely(key: jax.Array, stream: int, size: int) -> jax.Array:
    blocks = -(-size // 10)
    length = min(blocks, 1024 if jax.default_backend() == "cpu" else blocks)

    def run(number: jax.Array) -> jax.Array:
        words = chacha(
            key, number * length + lax.iota(jnp.uint32, length), jnp.uint32([stream, 1, 0]), 20
        )
        return jnp.concatenate(
            _box_muller(words[:5], words[5:10], (words[10:15].astype(jnp.float32) + 0.5) * 2.0**-32)
        )

    return (
        lax.map(run, lax.iota(jnp.uint32, -(-blocks // length))).ravel()[:size]
        if size
        else jnp.zeros(0)
    )


def _box_muller(
    first: jax.Array, second: jax.Array, fraction: jax.Array | float
) -> tuple[jax.Array, jax.Array]:
    # 31 bits and the fraction make a uniform number, written as 2**(exponent - 31) · (1 + x) with x
    # near 0.
    bits = lax.bitcast_convert_type(signed(first >> 1) + fraction, jnp.int32)
    exponent = (bits - _ROOT_HALF_BITS) >> 23
    x = lax.bitcast_convert_type(bits - (exponent << 23), jnp.float32) - 1
    radius = jnp.sqrt(
        2 * ((31 - exponent).astype(jnp.float32) * math.log(2) - x * _log1p_over_x(x))
    )
    return on_circle(radius, first, second)
