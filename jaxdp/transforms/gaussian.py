"""Standard normal noise that compiles to one fused loop.

`jax.random.normal` costs more than the rest of a wide dense model's step on a CPU, where XLA runs
its Threefry rounds as a loop over whole arrays. This is the same cipher (Salmon et al. 2011),
unrolled, followed by the Box-Muller transform. Its tails reach 6.7 standard deviations.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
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


@jax.jit
def _pairs(key: jax.Array, stream: jax.Array, counters: jax.Array) -> tuple[jax.Array, jax.Array]:
    return box_muller(*threefry(key, counters, stream))


def standard_normal(key: jax.Array, stream: int, shape: tuple[int, ...]) -> jax.Array:
    """float32 noise. Draws under one key are independent as long as their `stream`s differ."""
    size = math.prod(shape)
    if size > 2**33:
        raise ValueError(f"A leaf of {size:,} elements would repeat its noise. Split it into leaves of 2**33 at most.")
    pairs = _pairs(key, jnp.uint32(stream), lax.iota(jnp.uint32, (size + 1) // 2))
    return jnp.concatenate(pairs)[:size].reshape(shape)


def _signed(words: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(words, jnp.int32).astype(jnp.float32)


def _series(square: jax.Array, degree: int) -> jax.Array:
    """The Taylor series of cos(x) for an even degree, and of sin(x)/x for an odd one."""
    total = jnp.zeros_like(square)
    for power in range(degree, -1, -2):
        total = total * square + (-1) ** (power // 2) / math.factorial(power)
    return total
