"""The inverse of a Cholesky factor, without waking LAPACK's threads.

On a CPU, OpenBLAS's threads spin for a tenth of a second after a call that used them, and take
their cores from the training step. So LAPACK gets only blocks that it runs on one thread.
"""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxdp.gradients.rounding import einsum

_MOST_FACTORED, _MOST_SOLVED = 128, 16
_MOST_SPLIT = 1024  # past this, the work is long enough to repay the threads


def inverse_root(matrix: jax.Array) -> jax.Array:
    """The lower triangular X with XᵀX = matrix⁻¹.

    It holds NaN unless `matrix` is positive definite.
    """
    if jax.default_backend() != "cpu" or len(matrix) > _MOST_SPLIT:
        return _solve(_cholesky(matrix))
    return _factor(matrix)[1]


def _factor(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The Cholesky factor and its inverse."""
    if len(matrix) <= _MOST_FACTORED:
        lower = _cholesky(matrix)
        return lower, _invert(lower[None])[0]
    half = len(matrix) // 2
    top, top_inverse = _factor(matrix[:half, :half])
    corner = _times_transpose(matrix[half:, :half], top_inverse)
    # One refinement makes a product with the inverse as accurate as a solve.
    corner += _times_transpose(matrix[half:, :half] - _times_transpose(corner, top), top_inverse)
    bottom, bottom_inverse = _factor(matrix[half:, half:] - _times_transpose(corner, corner))
    return _join(top, corner, bottom), _join_inverses(top_inverse, corner, bottom_inverse)


def _invert(lowers: jax.Array) -> jax.Array:
    """Inverts a stack of lower triangular matrices, both halves of each at once."""
    size = lowers.shape[-1]
    if size <= _MOST_SOLVED:
        return _solve(lowers)
    if size % 2:
        lowers = jnp.pad(lowers, ((0, 0), (0, 1), (0, 1))).at[:, size, size].set(1)
    half = lowers.shape[-1] // 2
    top, bottom = jnp.split(
        _invert(jnp.concatenate([lowers[:, :half, :half], lowers[:, half:, half:]])), 2
    )
    return _join_inverses(top, lowers[:, half:, :half], bottom)[:, :size, :size]


def _join_inverses(top: jax.Array, corner: jax.Array, bottom: jax.Array) -> jax.Array:
    return _join(top, -einsum("...ij,...jk,...kl->...il", bottom, corner, top), bottom)


def _join(top: jax.Array, corner: jax.Array, bottom: jax.Array) -> jax.Array:
    return jnp.block([[top, jnp.zeros_like(corner.mT)], [corner, bottom]])


def _times_transpose(first: jax.Array, second: jax.Array) -> jax.Array:
    return einsum("ik,jk->ij", first, second)


def _cholesky(matrix: jax.Array) -> jax.Array:
    return jnp.linalg.cholesky(matrix, symmetrize_input=False)


def _solve(lower: jax.Array) -> jax.Array:
    return solve_triangular(
        lower,
        jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape),
        lower=True,
    )
