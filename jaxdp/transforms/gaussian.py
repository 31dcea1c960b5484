"""Standard normal noise that compiles to one fused loop.

`jax.random.normal` costs more than the rest of a wide dense model's step on a CPU, where XLA runs
its Threefry rounds as a loop over whole arrays. This is the same cipher (Salmon et al. 2011),
unrolled, followed by the Box-Muller transform. Its tails reach 6.7 standard deviations. A key of
eight words takes ChaCha20 instead, and more bits, which reach 9.4.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.devices.mesh import count_devices
from jaxdp.errors import InputError
from jaxdp.transforms.chacha import KEY_WORDS, chacha20

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_ROOT_HALF_BITS = np.float32(math.sqrt(0.5)).view(np.int32)
_SMALL_LEAF, _LARGE_LEAF = 2**14, 2**21
_BLOCKS_AT_ONCE = 1024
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


def subkey(key: jax.Array, number: jax.Array | int, purpose: int) -> jax.Array:
    """A key that is independent of `key`'s subkeys for every other number or purpose."""
    if is_secure(key):
        return _secure_subkey(key, number, purpose)
    return jnp.stack(threefry(key, jnp.asarray(number, jnp.uint32), jnp.uint32(purpose)))


def is_secure(key: jax.Array) -> bool:
    return key.shape[-1] == KEY_WORDS


@jax.jit
def _secure_subkey(key: jax.Array, number: jax.Array, purpose: int) -> jax.Array:
    return chacha20(key, jnp.asarray(number, jnp.uint32)[None], jnp.uint32([purpose, 0, 0]))[:KEY_WORDS, 0]


def _polynomial(function: Callable[..., Any], degree: int, low: float, high: float) -> Callable[..., jax.Array]:
    """`function` on [low, high], as its Chebyshev interpolant."""
    fitted = np.polynomial.Chebyshev.interpolate(function, degree, (low, high)).convert(kind=np.polynomial.Polynomial)
    return lambda x: functools.reduce(lambda total, term: total * x + term, fitted.coef[::-1].tolist())


# Accurate to float32 on the ranges used. XLA's own spend time on the rest, or do not vectorise.
_log1p_over_x = _polynomial(lambda x: np.log1p(x) / x, 8, math.sqrt(0.5) - 1, math.sqrt(2) - 1)
_cos_of_root = _polynomial(lambda x: np.cos(np.sqrt(x)), 4, 0, (math.pi / 2) ** 2)
_sinc_of_root = _polynomial(lambda x: np.sinc(np.sqrt(x) / np.pi), 4, 0, (math.pi / 2) ** 2)


def box_muller(first: jax.Array, second: jax.Array, fraction: Any = 0.5) -> tuple[jax.Array, jax.Array]:
    """Two independent standard normals from two uniform words. A uniform `fraction` fills in the tails."""
    # 31 bits make a uniform number, written as 2**(exponent - 31) · (1 + x) with x near 0.
    bits = lax.bitcast_convert_type(_signed(first >> 1) + fraction, jnp.int32)
    exponent = (bits - _ROOT_HALF_BITS) >> 23
    x = lax.bitcast_convert_type(bits - (exponent << 23), jnp.float32) - 1
    radius = jnp.sqrt(2 * ((31 - exponent).astype(jnp.float32) * math.log(2) - x * _log1p_over_x(x)))
    # The last bit is the radius's sign, so the angle needs only half a circle.
    radius = lax.bitcast_convert_type(lax.bitcast_convert_type(radius, jnp.uint32) | first << 31, jnp.float32)
    angle = _signed(second) * (math.pi * 2.0**-32)
    return radius * _cos_of_root(angle * angle), radius * angle * _sinc_of_root(angle * angle)


def standard_normals(
    key: jax.Array, shapes: Sequence[tuple[int, ...]], after: Sequence[jax.Array] = ()
) -> list[jax.Array]:
    """Independent float32 noise of each shape. `key` must not be used again.

    `after` has an array for each shape, and changes no value. A large draw waits for its array, or
    XLA would make it first, and hold it through the whole backward pass.
    """
    sizes = [math.prod(shape) for shape in shapes]
    if max(sizes, default=0) >= 2**32:
        raise InputError(f"A leaf of {max(sizes):,} elements would repeat its noise. Split it below 2**32.")
    # Each draw is a kernel to compile, so the small leaves share one.
    draw, least = (_draw_securely, _LARGE_LEAF // 8) if is_secure(key) else (_draw, _SMALL_LEAF)
    small = [size for size in sizes if size < least]
    pooled = iter(jnp.split(draw(key, 0, sum(small)), np.cumsum(small[:-1], dtype=int)))
    drawn = []
    for index, (size, shape) in enumerate(zip(sizes, shapes, strict=True)):
        if size < least:
            drawn.append(next(pooled).reshape(shape))
        elif is_secure(key):
            drawn.append(_draw_securely(key, index + 1, size).reshape(shape))
        elif count_devices(after[index] if after else key) > 1:
            drawn.append(_draw_in_place(key, index + 1, shape))
        else:
            awaited = after[index].ravel()[0] > 0 if after and size >= _LARGE_LEAF else False
            drawn.append(_draw(key, index + 1, size, awaited).reshape(shape))
    return drawn


@functools.partial(jax.jit, static_argnames="size")
def _draw(key: jax.Array, stream: int, size: int, awaited: jax.Array | bool = False) -> jax.Array:
    def pairs() -> jax.Array:
        counters = lax.iota(jnp.uint32, (size + 1) // 2)
        return lax.complex(*box_muller(*threefry(key, counters, jnp.asarray(stream, jnp.uint32))))

    def unfused_pairs() -> jax.Array:
        # Fused into its consumer, the cipher would run once for each half of a pair, and often not
        # vectorise. A branch that is always taken stops that on a CPU, where a barrier does not.
        return lax.cond((key[0] | 1 > 0) | awaited, pairs, lambda: jnp.full((size + 1) // 2, jnp.nan, jnp.complex64))

    drawn = lax.platform_dependent(cpu=unfused_pairs, default=pairs)
    # Laying the halves out in alternate rows reads each pair twice while it is still in the cache.
    drawn = drawn.reshape(-1, 1, _run_length(size)) if size else drawn[None, None]
    return jnp.where(np.array([[[True], [False]]]), drawn.real, drawn.imag).reshape(-1)[:size]


@functools.partial(jax.jit, static_argnames="shape")
def _draw_in_place(key: jax.Array, stream: int, shape: tuple[int, ...]) -> jax.Array:
    """The values of `_draw`, each from its own index. However the leaf is split, a device draws its part alone."""
    index, run = jnp.zeros(shape, jnp.uint32), np.uint32(_run_length(math.prod(shape)))
    for axis, length in enumerate(shape):
        index = index * np.uint32(length) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    pair = box_muller(*threefry(key, index // run // 2 * run + index % run, jnp.asarray(stream, jnp.uint32)))
    return jnp.where(index // run % 2 == 0, *pair)


@functools.partial(jax.jit, static_argnames="size")
def _draw_securely(key: jax.Array, stream: int, size: int) -> jax.Array:
    """Ten normals from each block, three words to a pair. Blocks are made in runs that fit a cache."""
    blocks = -(-size // 10)
    length = min(blocks, _BLOCKS_AT_ONCE if jax.default_backend() == "cpu" else blocks)

    def run(number: jax.Array) -> jax.Array:
        words = chacha20(key, number * length + lax.iota(jnp.uint32, length), jnp.uint32([stream, 1, 0]))
        return jnp.concatenate(box_muller(words[:5], words[5:10], (words[10:15].astype(jnp.float32) + 0.5) * 2.0**-32))

    return lax.map(run, lax.iota(jnp.uint32, -(-blocks // length))).ravel()[:size] if size else jnp.zeros(0)


def _run_length(size: int) -> int:
    """How many pairs' first halves lie in a row, before their second halves."""
    return 1024 if size % 2048 == 0 else (size + 1) // 2


def _signed(words: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(words, jnp.int32).astype(jnp.float32)
