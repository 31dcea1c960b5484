"""Eight standard normals from a block of 512 uniform bits, with tails that reach 18.7 standard
deviations.

Box and Muller's radius is √(−2 ln u). A word for u would end it at 6.7, and leave gaps well before
that. Here u = 2⁻ᵍ(1 − t), where t is uniform up to ½ and g is a run of zero bits, so u is as fine
near 0 as anywhere. The four pairs take their runs in turn from the block's last 256 bits. They are
independent and exact, to float32, unless those bits hold fewer than four ones. `accounting.tails`
charges that chance to δ.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NORMALS = 8  # from one block


def block_normals(words: Sequence[jax.Array]) -> list[jax.Array]:
    """The 8 normals of the blocks whose 16 words are given."""
    normals: list[jax.Array] = []
    for run, fraction, turn in zip(_zero_runs(words[8:]), words[:4], words[4:8], strict=True):
        t = (signed(fraction >> 1) + 0.5) * 2.0**-32
        radius = jnp.sqrt(2 * (signed(run) * math.log(2) + t * _minus_log1m_over_x(t)))
        normals += on_circle(radius, fraction, turn)
    return normals


def on_circle(radius: jax.Array, sign: jax.Array, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A uniform point.

    The last bit of `sign` is the radius's sign, so the word `turn` needs only half a circle.
    """
    radius = lax.bitcast_convert_type(
        lax.bitcast_convert_type(radius, jnp.uint32) | sign << 31, jnp.float32
    )
    angle = signed(turn) * (math.pi * 2.0**-32)
    return radius * _cos_of_root(angle * angle), radius * angle * _sinc_of_root(angle * angle)


def signed(words: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(words, jnp.int32).astype(jnp.float32)


def polynomial(
    function: Callable[..., Any], degree: int, low: float, high: float
) -> Callable[..., jax.Array]:
    """`function` on [low, high], as its Chebyshev interpolant."""
    fitted = np.polynomial.Chebyshev.interpolate(function, degree, (low, high)).convert(
        kind=np.polynomial.Polynomial
    )
    return lambda x: functools.reduce(
        lambda total, term: total * x + term, fitted.coef[::-1].tolist()
    )


# Accurate to float32 on the ranges used. XLA's own spend time on the rest, or do not vectorise.
_minus_log1m_over_x = polynomial(lambda x: -np.log1p(-x) / x, 9, 0, 0.5)
_cos_of_root = polynomial(lambda x: np.cos(np.sqrt(x)), 4, 0, (math.pi / 2) ** 2)
_sinc_of_root = polynomial(lambda x: np.sinc(np.sqrt(x) / np.pi), 4, 0, (math.pi / 2) ** 2)


def _zero_runs(words: Sequence[jax.Array]) -> list[jax.Array]:
    """How many zeros come before each of the first four ones, since the one before it."""
    runs, start = [], jnp.uint32(0)
    for _ in range(NORMALS // 2):
        word, place = words[-1], jnp.uint32(len(words) - 1)
        for earlier in reversed(range(len(words) - 1)):
            has_one = words[earlier] != 0
            word = jnp.where(has_one, words[earlier], word)
            place = jnp.where(has_one, np.uint32(earlier), place)
        zeros = lax.clz(word)
        runs.append(32 * place + zeros - start)
        start, rest = 32 * place + zeros + (word != 0), word & np.uint32(2**31 - 1) >> zeros
        words = [jnp.where(place == index, rest, other) for index, other in enumerate(words)]
    return runs
