"""Standard normal noise that compiles to one fused loop.

`jax.random.normal` costs more than the rest of a wide dense model's step on a CPU, where XLA runs
its Threefry rounds as a loop over whole arrays. This is the same cipher (Salmon et al. 2011),
unrolled, followed by the Box-Muller transform. Its tails reach 6.7 standard deviations.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.errors import InputError

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_SMALL_LEAF = 2**14
_KEY_PARITY = np.uint32(0x1BD11BDA)


def threefry(key: jax.Array, first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Threefry-2x32 with 20 rounds, of the counter (first, second)."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY)
    first, second = first + schedule[0], second + schedule[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            first += second
            second = (second << rotation | second >> (32 - rotation)) ^ first
        first += schedule[group % 3]
        second += schedule[(group + 1) % 3] + group
    return first, second


def box_muller(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two independent standard normals from two uniform words."""
    uniform = (_signed(first >> 1) + 0.5) * 2.0**-31
    radius = jnp.sqrt(-2 * jnp.log(uniform))
    radius = jnp.where(first & 1 == 1, radius, -radius)
    # The sign above covers the other half circle. On this half, short series are exact to
    # float32, and unlike XLA's sine and cosine they vectorise.
    angle = _signed(second | 1) * (math.pi * 2.0**-32)
    return radius * _series(angle * angle, 12), radius * angle * _series(angle * angle, 11)


def standard_normals(key: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Independent float32 noise of each shape. `key` is two words, and must not be used again."""
    sizes = [math.prod(shape) for shape in shapes]
    if max(sizes, default=0) > 2**33:
        raise InputError(f"A leaf of {max(sizes):,} elements would repeat its noise. Split it below 2**33.")
    # Each draw is a kernel to compile, so the small leaves share one.
    small = [size for size in sizes if size < _SMALL_LEAF]
    pooled = iter(jnp.split(_draw(key, 0, sum(small)), np.cumsum(small[:-1], dtype=int)))
    return [
        (next(pooled) if size < _SMALL_LEAF else _draw(key, stream, size)).reshape(shape)
        for stream, (size, shape) in enumerate(zip(sizes, shapes, strict=True), start=1)
    ]


@functools.partial(jax.jit, static_argnames="size")
def _draw(key: jax.Array, stream: int, size: int) -> jax.Array:
    def pairs() -> jax.Array:
        counters = lax.iota(jnp.uint32, (size + 1) // 2)
        return lax.complex(*box_muller(*threefry(key, counters, jnp.asarray(stream, jnp.uint32))))

    def unfused_pairs() -> jax.Array:
        # Fused into its consumer, the cipher would run once for each half of a pair, and often not
        # vectorise. A branch that is always taken stops that on a CPU, where a barrier does not.
        return lax.cond(key[0] | 1 > 0, pairs, lambda: jnp.full((size + 1) // 2, jnp.nan, jnp.complex64))

    drawn = lax.platform_dependent(cpu=unfused_pairs, default=pairs)
    return jnp.where(np.array([[True], [False]]), drawn.real[None], drawn.imag[None]).reshape(-1)[:size]


def _signed(words: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(words, jnp.int32).astype(jnp.float32)


def _series(square: jax.Array, degree: int) -> jax.Array:
    """The Taylor series of cos(x) for an even degree, and of sin(x)/x for an odd one."""
    total = jnp.zeros_like(square)
    for power in range(degree, -1, -2):
        total = total * square + (-1) ** (power // 2) / math.factorial(power)
    return total
