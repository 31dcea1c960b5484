"""Which rows a batch's gradients came from, in a few words that a plan compares with the rows that
it drew.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.errors import InputError

MARKED_ARRAYS, LENGTHS = 3, 2**10
_GLANCED_LEAVES, _GLANCED_VALUES = 2, 256
_COLUMNS, _LEAST_VARIETY, _FRACTION_VARIETY = 4, 24, 8
SHARED_BATCH = (
    "The loss reads its own batch, as a shared argument or from outside, so one example moves "
    "every gradient and "
    "clipping bounds nothing. "
    "Keep what an example is compared with inside that example, or take it from public data."
)


class Provenance(NamedTuple):
    """Not private."""

    marks: jax.Array  # of the batch's first arrays, (MARKED_ARRAYS, 2)
    shares_batch: jax.Array  # whether the loss also reads a copy of one of them
    # If the loss reads an array as long as the batch: a checksum of the shapes but for that length,
    # then the length.
    shared_shapes: jax.Array
    weights: jax.Array  # a digest of those at which the gradients were taken
    public_rows: jax.Array


def provenance(
    batch: Any, params: Any = (), shared: Sequence[Any] = (), is_marked: bool = True
) -> Provenance:
    """`shared` is every array that the loss reads, beside its example and the parameters.

    Only plans read marks.
    """
    columns = jax.tree.leaves(batch)
    if {*map(id, columns)} & {*map(id, shared)}:
        raise InputError(SHARED_BATCH)
    rows, marked = len(columns[0]), _markable(columns) if is_marked else []
    marks = jnp.array(
        [*map(_device_mark, marked), *[np.zeros(2, np.uint32)] * (MARKED_ARRAYS - len(marked))]
    )
    sizes = {np.size(column) for column in marked}
    alike = [
        x for x in shared if _is_numeric(x) and np.shape(x)[:1] == (rows,) and np.size(x) in sizes
    ]
    copies = [
        ((marks == _device_mark(x)) & (marks != 0)).all(axis=1).any() for x in alike[:MARKED_ARRAYS]
    ]
    shapes = str([["rows" if length == rows else length for length in np.shape(x)] for x in shared])
    following = (
        zlib.crc32(shapes.encode()) // LENGTHS * LENGTHS + rows % LENGTHS if "rows" in shapes else 0
    )
    shares_batch = jnp.array(copies, bool).any()
    if not isinstance(shares_batch, jax.core.Tracer) and shares_batch:
        raise InputError(SHARED_BATCH)
    return Provenance(
        marks,
        shares_batch,
        jnp.uint32(following),
        glance(params if is_marked else ()),
        jnp.int32(0),
    )


def host_marks(batch: Any) -> np.ndarray:
    """The `marks` that `provenance` finds for these arrays."""
    marks = np.zeros((MARKED_ARRAYS, 2), np.uint32)
    with np.errstate(all="ignore"):
        for place, column in enumerate(_markable(jax.tree.leaves(batch))):
            sample = _sample(np.asarray(column)).astype(np.float32)
            marks[place] = _mark(sample, _host_weights(sample.size))
    return marks


def scramble(words: Any) -> Any:
    """A bijection of uint32 words, NumPy's or JAX's, that keeps 0.

    It guards against slips, and not against attacks.
    """
    words = (words ^ words >> 16) * np.uint32(0x9E3779B1)
    words = (words ^ words >> 15) * np.uint32(0xB7E15163)
    return words ^ words >> 16


def glance(tree: Any) -> jax.Array:
    """A digest of a few values of the smallest arrays, such as biases.

    Reading all would take time.
    """
    smallest = sorted(filter(_is_numeric, jax.tree.leaves(tree)), key=np.size)[:_GLANCED_LEAVES]
    corners = [
        leaf[(0,) * (leaf.ndim - 1)][:_GLANCED_VALUES] if leaf.ndim else leaf for leaf in smallest
    ]
    return digest(corners) if corners else jnp.uint32(0)


@jax.jit
def digest(arrays: Sequence[jax.Array]) -> jax.Array:
    """One word that follows every value and its place."""
    bits = jnp.concatenate([array.astype(jnp.float32).ravel() for array in arrays]).view(jnp.uint32)
    return scramble(bits * (2 * jnp.arange(len(bits), dtype=jnp.uint32) + 1) ^ bits >> 16).sum(
        dtype=jnp.uint32
    )


def _is_numeric(array: Any) -> bool:
    dtype = getattr(array, "dtype", object)
    is_real = isinstance(dtype, np.dtype) and (dtype.kind in "biuf" or dtype == jnp.bfloat16)
    return is_real and array.size > 0


def _markable(columns: list[Any]) -> list[Any]:
    return list(filter(_is_numeric, columns))[:MARKED_ARRAYS]


def _sample(column: Any) -> Any:
    """A few values of each row, away from its edges, which are often blank."""
    width = math.prod(column.shape[1:])
    stride = max(1, width // _COLUMNS)
    return column.reshape(len(column), width)[:, stride // 2 : stride * _COLUMNS : stride]


def _mark(sample: Any, weights: Any) -> Any:
    """Two words that rows of padding leave alone.

    They are 0 for values so plain that other rows could match them.
    """
    before, after = sample[:-1], sample[1:]
    # A change from the row before counts for more if it is to a fraction, and a fall to 0 may be
    # the padding.
    changes = (before != after) & (after != 0)
    variety = changes.sum() + (_FRACTION_VARIETY - 1) * (changes & (after != after.round())).sum()
    mark = (scramble(sample.view(np.uint32)).ravel() * weights).sum(axis=1, dtype=np.uint32)
    return mark * (variety >= _LEAST_VARIETY)


@jax.jit
def _device_mark(column: jax.Array) -> jax.Array:
    sample = _sample(column).astype(jnp.float32)
    return _mark(sample, _weights(jnp.arange(sample.size, dtype=jnp.uint32)))


def _weights(places: Any) -> Any:
    return scramble(2 * places + np.array([[1], [2]], np.uint32)) | 1


@functools.lru_cache(maxsize=16)
def _host_weights(size: int) -> np.ndarray:
    return _weights(np.arange(size, dtype=np.uint32))
