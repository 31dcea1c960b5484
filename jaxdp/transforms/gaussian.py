"""Standard normal noise for a whole step, in kernels that fuse and shard.

Each block of 512 bits gives eight neighbouring normals. The bits are ChaCha12's for a key of eight
words, and ChaCha8's for a key of two. A value depends on the key, the step and its place, and not
on how it is drawn.

Each draw is a kernel of 1,500 operations, which a GPU's compiler takes seconds to fuse. So leaves
share draws.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.accounting.schedule import MOST_WEIGHTS
from jaxdp.devices.mesh import may_be_split
from jaxdp.errors import InputError
from jaxdp.transforms.box_muller import NORMALS, block_normals
from jaxdp.transforms.chacha import KEY_WORDS, chacha, chacha_unrolled
from jaxdp.transforms.threefry import threefry

_OF_NOISE = 2  # keeps these blocks apart from those of `subkey`
_SMALL_LEAF = 2**14  # smaller leaves are pooled, so this fixes which value goes where
_AT_ONCE_ON_CPU, _AT_ONCE_ELSEWHERE = 2**23, 2**29
_FEW_BLOCKS, _LEAST_AWAITED = 2**9, 2**21
_EVEN_SHARES = 240  # a CPU draws five times slower if its threads cannot share the blocks equally


class _Place(NamedTuple):
    """Of a leaf, among a step's blocks."""

    start: int
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + -(-math.prod(self.shape) // NORMALS)


def subkey(key: jax.Array, number: jax.Array | np.uint32 | int, purpose: int) -> jax.Array:
    """A key that is independent of `key`'s subkeys for every other number or purpose."""
    if is_secure(key):
        return _secure_subkey(key, jnp.asarray(number, jnp.uint32), purpose)
    return jnp.stack(threefry(key, jnp.asarray(number, jnp.uint32), jnp.uint32(purpose)))


def is_secure(key: jax.Array) -> bool:
    return key.shape[-1] == KEY_WORDS


def standard_normals(key: jax.Array, step: jax.Array, like: Sequence[jax.Array]) -> list[jax.Array]:
    """Independent float32 noise in the shape of each array.

    The key must not be used again for this step.
    """
    if max((leaf.size for leaf in like), default=0) >= 2**32:
        raise InputError("A leaf of 2**32 elements or more would repeat its noise. Split it.")
    if sum(leaf.size for leaf in like) > MOST_WEIGHTS:
        raise InputError(f"δ allows for the noise of {MOST_WEIGHTS:,} weights. Train fewer.")
    sizes = [leaf.size for leaf in like if leaf.size < _SMALL_LEAF]
    large = [leaf for leaf in like if leaf.size >= _SMALL_LEAF]
    # Tracing a draw takes longer than a small one runs, so pools come in few sizes. XLA is slow to
    # simplify one block.
    places = [_Place(0, (max(2 * NORMALS, 1 << (sum(sizes) - 1).bit_length()),))]
    for leaf in large:
        places.append(_Place(places[-1].stop, leaf.shape))
    step = jnp.asarray(step, jnp.uint32)
    if any(map(may_be_split, large)):
        drawn = _draw_by_shape(key, step, places, [None, *large])
    else:
        drawn = []
        for neighbours in _neighbours(places):
            drawn += _draw_together(
                key, step, neighbours, [None, *large][len(drawn) + len(neighbours) - 1]
            )
    pooled, separate = iter(jnp.split(drawn[0], np.cumsum(sizes, dtype=int))), iter(drawn[1:])
    return [
        next(pooled if leaf.size < _SMALL_LEAF else separate).reshape(leaf.shape) for leaf in like
    ]


def _neighbours(places: Sequence[_Place]) -> Iterator[list[_Place]]:
    """Runs of leaves that are few enough to hold the noise of at once."""
    most = _AT_ONCE_ON_CPU if jax.default_backend() == "cpu" else _AT_ONCE_ELSEWHERE
    run = [places[0]]
    for place in places[1:]:
        if (place.stop - run[0].start) * NORMALS > most:
            yield run
            run = []
        run.append(place)
    yield run


def _draw_together(
    key: jax.Array, step: jax.Array, places: list[_Place], after: jax.Array | None
) -> list[jax.Array]:
    """One flat draw, cut into leaves.

    `after` is the last of them, if it is large. It changes no value.
    """
    first, blocks = places[0].start, places[-1].stop - places[0].start
    address = jnp.append(_words(first), step)
    spans = [slice(place.start - first, place.stop - first) for place in places]
    if jax.default_backend() == "cpu" and after is None and blocks <= _FEW_BLOCKS:
        leaves = [_draw_few(key, step, blocks)]
    elif jax.default_backend() == "cpu":
        # A large draw waits for its leaf, or XLA would make it first, and hold it through the whole
        # backward pass.
        awaited = after is not None and blocks * NORMALS >= _LEAST_AWAITED and after.ravel()[0] > 0
        whole = _draw_on_cpu(key, address, blocks + -blocks % _EVEN_SHARES, awaited)
        leaves = [whole[span] for span in spans]
    else:
        # The barrier leaves one kernel with an output for each lane, and keeps the cipher out of
        # each leaf's update.
        lanes = lax.optimization_barrier(_draw_lanes(key, _waiting(address, after), (blocks,)))
        leaves = [_interleaved([lane[span] for lane in lanes]) for span in spans]
    return [
        leaf.ravel()[: math.prod(place.shape)] for leaf, place in zip(leaves, places, strict=True)
    ]


def _draw_by_shape(
    key: jax.Array, step: jax.Array, places: Sequence[_Place], like: Sequence[jax.Array | None]
) -> list[jax.Array]:
    """One draw for all the leaves of a shape.

    However they are split, a device draws its part alone.
    """
    drawn: dict[_Place, jax.Array] = {}
    for shape in dict.fromkeys(place.shape for place in places):
        alike = [place for place in places if place.shape == shape]
        addresses = jnp.stack([jnp.append(_words(place.start), step) for place in alike])
        if jax.default_backend() != "cpu":
            addresses = _waiting(addresses, like[places.index(alike[0])])
        if shape[-1] % NORMALS:
            leaves = list(
                lax.optimization_barrier(
                    jax.vmap(_draw_each_value, (None, 0, None))(key, addresses, shape)
                )
            )
        else:
            blocks = (*shape[:-1], shape[-1] // NORMALS)
            lanes = lax.optimization_barrier(
                jax.vmap(_draw_lanes, (None, 0, None))(key, addresses, blocks)
            )
            leaves = [_interleaved(own).reshape(shape) for own in zip(*lanes, strict=True)]
        drawn |= zip(alike, leaves, strict=True)
    return [drawn[place] for place in places]


def _waiting(address: jax.Array, leaf: jax.Array | None) -> jax.Array:
    """The same address, known only once `leaf` is.

    XLA might otherwise hold the noise through the backward pass.
    """
    if leaf is None:
        return address
    corner = leaf[(0,) * leaf.ndim]
    return address + ((corner > 0) & (corner < 0))


def _words(block: int) -> np.ndarray:
    return np.array([block % 2**32, block // 2**32], np.uint32)


@functools.partial(jax.jit, static_argnames="blocks")
def _draw_few(key: jax.Array, step: jax.Array, blocks: int) -> jax.Array:
    """A step's first blocks, from the cipher's loop.

    For a small model it compiles sooner, and runs as fast.
    """
    long_key, rounds = _cipher(key)
    words = chacha(
        long_key,
        jnp.arange(blocks, dtype=jnp.uint32),
        jnp.array([0, step, _OF_NOISE], jnp.uint32),
        rounds,
    )
    return jnp.stack(block_normals(list(words)), axis=1)


@functools.partial(jax.jit, static_argnames="blocks")
def _draw_on_cpu(
    key: jax.Array, address: jax.Array, blocks: int, awaited: jax.Array | bool
) -> jax.Array:
    """LLVM unrolls the loop over a block's lanes, finds that they share one cipher, and vectorises
    across blocks.
    """

    # Keep the index whole. Given a block's number broadcast over its lanes, XLA's simplifier runs
    # for ten seconds.
    each_value = functools.partial(_draw_each_value, shape=(blocks, NORMALS))
    draw = jnp.vectorize(each_value, signature="(k),(a)->(b,n)")

    # Fused into its consumer, the cipher would run once for each lane. A branch that is always
    # taken stops that on a CPU, where a barrier does not.
    @jax.custom_batching.custom_vmap
    def unfused(key: jax.Array, address: jax.Array, awaited: jax.Array) -> jax.Array:
        never = functools.partial(
            jnp.full, (*key.shape[:-1], blocks, NORMALS), jnp.nan, jnp.float32
        )
        return lax.cond((key.ravel()[0] | 1 > 0) | awaited.any(), lambda: draw(key, address), never)

    @unfused.def_vmap  # or the branch would become a select
    def _(size: int, are_batched: list[bool], *given: jax.Array) -> tuple[jax.Array, bool]:
        pairs = zip(given, are_batched, strict=True)
        return unfused(
            *(x if is_batched else jnp.broadcast_to(x, (size, *x.shape)) for x, is_batched in pairs)
        ), True

    return unfused(key, address, jnp.asarray(awaited))


@functools.partial(jax.jit, static_argnames="blocks")
def _draw_lanes(key: jax.Array, address: jax.Array, blocks: tuple[int, ...]) -> list[jax.Array]:
    """Each block's first normal, then each block's second, and so on."""
    return _normals(key, address, _indices(blocks))


@functools.partial(jax.jit, static_argnames="shape")
def _draw_each_value(key: jax.Array, address: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A GPU runs the cipher for every value here, so it comes here only for rows that do not hold
    whole blocks.
    """
    index = _indices(shape)
    return _picked(_normals(key, address, index // NORMALS), index % NORMALS)


def _normals(key: jax.Array, address: jax.Array, offsets: jax.Array) -> list[jax.Array]:
    """Elementwise, so that it is one kernel.

    `address` is the two words of the first block's number, and the step.
    """
    low = address[0] + offsets
    nonce = address[1] + (low < offsets), address[2], np.uint32(_OF_NOISE)
    long_key, rounds = _cipher(key)
    return block_normals(chacha_unrolled(long_key, low, nonce, rounds))


def _cipher(key: jax.Array) -> tuple[jax.Array, int]:
    """ChaCha's key, and its number of rounds."""
    return jnp.tile(key, KEY_WORDS // len(key)), 12 if is_secure(key) else 8


def _interleaved(normals: Sequence[jax.Array]) -> jax.Array:
    """A stack along a last axis, in a form that fuses into whatever reads it."""
    lanes = lax.broadcasted_iota(jnp.uint32, (*normals[0].shape, NORMALS), normals[0].ndim)
    return _picked([normal[..., None] for normal in normals], lanes)


def _picked(normals: Sequence[jax.Array], lanes: jax.Array) -> jax.Array:
    picked = normals[0]
    for lane, normal in enumerate(normals[1:], 1):
        picked = jnp.where(lanes == lane, normal, picked)
    return picked


def _indices(shape: tuple[int, ...]) -> jax.Array:
    """Each element's place, from its own coordinates."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, length in enumerate(shape):
        index = index * np.uint32(length) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


@jax.jit
def _secure_subkey(key: jax.Array, number: jax.Array, purpose: int) -> jax.Array:
    return chacha(key, number[None], jnp.uint32([purpose, 0, 0]), 20)[:KEY_WORDS, 0]
