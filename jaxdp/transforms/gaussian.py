"""Standard normal noise for a whole step, in kernels that fuse and shard.

Each block of 512 bits gives eight neighbouring normals. The bits are ChaCha12's for a key of eight words, and
ChaCha8's for a key of two. A value depends on the key, the step and its place, and not on how it is drawn.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.accounting.schedule import MOST_WEIGHTS
from jaxdp.devices.mesh import count_devices
from jaxdp.errors import InputError
from jaxdp.transforms.box_muller import NORMALS, block_normals
from jaxdp.transforms.chacha import KEY_WORDS, chacha, chacha_unrolled
from jaxdp.transforms.threefry import threefry

_OF_NOISE = 2  # keeps these blocks apart from those of `subkey`
_SMALL_LEAF, _STREAM = 2**14, 2**23  # these two fix which value goes where
_LEAST_AWAITED = 2**21


def subkey(key: jax.Array, number: jax.Array | np.uint32 | int, purpose: int) -> jax.Array:
    """A key that is independent of `key`'s subkeys for every other number or purpose."""
    if is_secure(key):
        return _secure_subkey(key, jnp.asarray(number, jnp.uint32), purpose)
    return jnp.stack(threefry(key, jnp.asarray(number, jnp.uint32), jnp.uint32(purpose)))


def is_secure(key: jax.Array) -> bool:
    return key.shape[-1] == KEY_WORDS


def standard_normals(key: jax.Array, step: jax.Array, like: Sequence[jax.Array]) -> list[jax.Array]:
    """Independent float32 noise in the shape of each array. The key must not be used again for this step."""
    if max((leaf.size for leaf in like), default=0) >= 2**32:
        raise InputError("A leaf of 2**32 elements or more would repeat its noise. Split it.")
    if sum(leaf.size for leaf in like) > MOST_WEIGHTS:
        raise InputError(f"δ allows for the noise of {MOST_WEIGHTS:,} weights. Train fewer.")
    # Each draw is a kernel to compile, so the small leaves share one.
    small, large = ([leaf for leaf in like if (leaf.size < _SMALL_LEAF) == is_small] for is_small in (True, False))
    sizes, drawn = [leaf.size for leaf in small], list[jax.Array]()
    # Tracing a draw takes longer than a small one runs, so pools come in few sizes. XLA is slow to simplify one block.
    pool = max(2 * NORMALS, 1 << (sum(sizes) - 1).bit_length())
    for stream, shapes in enumerate(_streams([(pool,), *(leaf.shape for leaf in large)])):
        address = jnp.stack([jnp.asarray(word, jnp.uint32) for word in (stream, step, _OF_NOISE)])
        drawn += _draw_stream(key, address, shapes, [None, *large][len(drawn) + len(shapes) - 1])
    pooled, separate = iter(jnp.split(drawn[0], np.cumsum(sizes, dtype=int))), iter(drawn[1:])
    return [next(pooled if leaf.size < _SMALL_LEAF else separate).reshape(leaf.shape) for leaf in like]


def _streams(shapes: Sequence[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    """Neighbouring leaves that are few enough to hold the noise of at once."""
    stream: list[tuple[int, ...]] = []
    for shape in shapes:
        if stream and sum(map(math.prod, [*stream, shape])) > _STREAM:
            yield stream
            stream = []
        stream.append(shape)
    yield stream


def _draw_stream(
    key: jax.Array, address: jax.Array, shapes: Sequence[tuple[int, ...]], after: jax.Array | None
) -> list[jax.Array]:
    """`after` is the stream's last leaf, if it has a large one. It changes no value."""
    *starts, blocks = np.cumsum([0, *(-(-math.prod(shape) // NORMALS) for shape in shapes)]).tolist()
    if jax.default_backend() != "cpu" or (after is not None and count_devices(after) > 1):
        return [_draw_in_place(key, address, np.uint32(at), shape) for at, shape in zip(starts, shapes, strict=True)]
    # A large draw waits for its leaf, or XLA would make it first, and hold it through the whole backward pass.
    awaited = after is not None and blocks * NORMALS >= _LEAST_AWAITED and after.ravel()[0] > 0
    whole = _draw_on_cpu(key, address, blocks, awaited).ravel()
    return [whole[at * NORMALS : at * NORMALS + math.prod(shape)] for at, shape in zip(starts, shapes, strict=True)]


@functools.partial(jax.jit, static_argnames="blocks")
def _draw_on_cpu(key: jax.Array, address: jax.Array, blocks: int, awaited: jax.Array | bool) -> jax.Array:
    """LLVM unrolls the loop over a block's lanes, finds that they share one cipher, and vectorises across blocks."""

    @functools.partial(jnp.vectorize, signature="(k),(a)->(b,n)")
    def draw(key: jax.Array, address: jax.Array) -> jax.Array:
        return _normals(key, address, *(lax.broadcasted_iota(jnp.uint32, (blocks, NORMALS), axis) for axis in (0, 1)))

    # Fused into its consumer, the cipher would run once for each lane. A branch that is always taken stops that
    # on a CPU, where a barrier does not.
    @jax.custom_batching.custom_vmap
    def unfused(key: jax.Array, address: jax.Array, awaited: jax.Array) -> jax.Array:
        never = functools.partial(jnp.full, (*key.shape[:-1], blocks, NORMALS), jnp.nan, jnp.float32)
        return lax.cond((key.ravel()[0] | 1 > 0) | awaited.any(), lambda: draw(key, address), never)

    @unfused.def_vmap  # or the branch would become a select
    def _(size: int, are_batched: list[bool], *given: jax.Array) -> tuple[jax.Array, bool]:
        pairs = zip(given, are_batched, strict=True)
        return unfused(*(x if is_batched else jnp.broadcast_to(x, (size, *x.shape)) for x, is_batched in pairs)), True

    return unfused(key, address, jnp.asarray(awaited))


@functools.partial(jax.jit, static_argnames="shape")
def _draw_in_place(key: jax.Array, address: jax.Array, start: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Each value from its own index. However the leaf is split, a device draws its part alone."""
    if shape[-1] % NORMALS:
        index = _indices(shape, len(shape))
        return _normals(key, address, start + index // NORMALS, index % NORMALS)
    # With lanes as an axis, the compiler sees that neighbours share a cipher.
    split = (*shape[:-1], shape[-1] // NORMALS, NORMALS)
    lanes = lax.broadcasted_iota(jnp.uint32, split, len(shape))
    return _normals(key, address, start + _indices(split, len(shape)), lanes).reshape(shape)


def _normals(key: jax.Array, address: jax.Array, counters: jax.Array, lanes: jax.Array) -> jax.Array:
    """Elementwise, so that it is one kernel."""
    words = chacha_unrolled(jnp.tile(key, KEY_WORDS // len(key)), counters, address, 12 if is_secure(key) else 8)
    picked, *others = block_normals(words)
    for lane, normal in enumerate(others, 1):
        picked = jnp.where(lanes == lane, normal, picked)
    return picked


def _indices(shape: tuple[int, ...], axes: int) -> jax.Array:
    """Each element's place among the first `axes`."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, length in enumerate(shape[:axes]):
        index = index * np.uint32(length) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


@jax.jit
def _secure_subkey(key: jax.Array, number: jax.Array, purpose: int) -> jax.Array:
    return chacha(key, number[None], jnp.uint32([purpose, 0, 0]), 20)[:KEY_WORDS, 0]
