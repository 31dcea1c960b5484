"""2×2 max-pooling that is several times faster on a CPU than `reduce_window` and its gradient."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

_CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))


def _corners(images: jax.Array, stride: int) -> list[jax.Array]:
    height, width = (stride * ((length - 2) // stride) + 1 for length in images.shape[-3:-1])
    return [images[..., i : i + height : stride, j : j + width : stride, :] for i, j in _CORNERS]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def max_pool(images: jax.Array, stride: int) -> jax.Array:
    """The maximum of each 2×2 window of (..., height, width, channels). Ties go to the first."""
    return functools.reduce(jnp.maximum, _corners(images, stride))


def _forward(images: jax.Array, stride: int) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    corners = _corners(images, stride)
    pooled = functools.reduce(jnp.maximum, corners)
    winner = jnp.full(pooled.shape, 3, jnp.int8)
    for index in (2, 1, 0):
        winner = jnp.where(corners[index] == pooled, jnp.int8(index), winner)
    return pooled, (winner, jnp.zeros((*images.shape[-3:-1], 0)))  # the empty array records a shape


def _backward(
    stride: int, saved: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array]:
    winner, extent = saved
    shares = []
    for index, corner in enumerate(_CORNERS):
        edges = [(0, 0, 0)] * cotangent.ndim
        for axis, start, length in zip((-3, -2), corner, extent.shape, strict=False):
            edges[axis] = (
                start,
                length - start - stride * (cotangent.shape[axis] - 1) - 1,
                stride - 1,
            )
        shares.append(
            lax.pad(jnp.where(winner == index, cotangent, 0), jnp.zeros((), cotangent.dtype), edges)
        )
    return (functools.reduce(jnp.add, shares),)


max_pool.defvjp(_forward, _backward)
