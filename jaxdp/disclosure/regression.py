"""Exact GNQ, as a ridge regression of each gradient on the others.

    λ·GNQⱼ = min over c of ‖gⱼ − Σ_{k≠j} cₖgₖ‖² + λ‖c‖²

Near its minimum this barely depends on c, so c may come from a better conditioned problem.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxdp.disclosure.cholesky import inverse_root
from jaxdp.gradients.rounding import einsum, on_accelerator

# A score is limited when rounding may have moved it by more than this share.
TOLERANCE = 1e-3
# In units of the machine epsilon, relative to the norms: an inner product's usual error, and the
# least ridge.
_NOISE, _FLOOR = 4, 32
# The growths of the Gram matrix's assumed error, from one roundoff.
_GROWTHS = 1.0, 8.0, 8.0**2, 8.0**4, 8.0**15


class Uniqueness(NamedTuple):
    """A batch's scores, and which of them rounding may have moved by more than 0.1%."""

    scores: jax.Array
    limited: jax.Array


def from_gram(gram: jax.Array, ridge: jax.Array, context: jax.Array | None) -> Uniqueness:
    """Scores from the gradients' inner products, (B, B)."""
    squares, identity = jnp.maximum(jnp.diagonal(gram), 0), jnp.eye(len(gram), dtype=gram.dtype)
    unit = jax.lax.rsqrt(squares + ridge)
    scaled = unit[:, None] * gram * unit[None, :]
    inside = (
        scaled if context is None else jnp.where(context[:, None] & context[None, :], scaled, 0)
    )
    ridges = ridge / (squares + ridge)
    inverse, raised, error = _floored_inverse(inside, ridges)
    # Row j of `combinations` is gⱼ less its fit, as coefficients of the scaled gradients.
    combinations = inverse / jnp.diagonal(inverse)[:, None]
    if context is not None:
        outside = identity
        # Newton's steps: the first is exact but for rounding, which the others remove.
        for _ in range(3):
            slopes = einsum("ik,jk->ij", outside, scaled) + (outside - identity) * raised[None, :]
            outside -= einsum("ik,jk->ij", jnp.where(context[None, :], slopes, 0), inverse)
        combinations = jnp.where(context[:, None], combinations, outside)
    residuals = (einsum("ik,jk->ij", combinations, scaled) * combinations).sum(axis=1)
    noise = error * (jnp.square(combinations) * jnp.diagonal(scaled)[None, :]).sum(axis=1)
    coefficients = (combinations - identity) * unit[None, :] / unit[:, None]
    # A residual that is all noise would be multiplied by 1/λ.
    gain = 1 + squares / ridge
    scores = jnp.square(coefficients).sum(axis=1) + jnp.where(
        residuals > noise, residuals * gain, 0
    )

    def hidden_fit() -> jax.Array:
        """The most that directions under the floor, which the fit all but ignores, could have
        explained.
        """
        slopes = (combinations - identity) * (raised - ridges)[None, :]
        return (
            jnp.square(einsum("ik,jk->ij", slopes, inverse) * raised[None, :]) / ridges[None, :]
        ).sum(axis=1)

    if on_accelerator():  # a branch would make the host wait
        doubt = noise + jnp.where((raised > ridges).any(), hidden_fit(), 0)
    else:
        doubt = noise + jax.lax.cond(
            (raised > ridges).any(), hidden_fit, lambda: jnp.zeros_like(noise)
        )
    return Uniqueness(scores, ~(doubt * gain <= TOLERANCE * scores))


def _floored_inverse(gram: jax.Array, ridges: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """(gram + diag(ridges))⁻¹, with ridges raised until they outweigh the entries' error; those;
    and that error.
    """
    identity, epsilon = jnp.eye(len(gram), dtype=gram.dtype), jnp.finfo(gram.dtype).eps

    def attempt(error: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        raised = jnp.maximum(ridges, _FLOOR * error)
        root = inverse_root(gram + identity * raised[None, :])
        inverse = einsum("ki,kj->ij", root, root)
        # Each product is at most 1 if the Gram matrix is positive semi-definite, as a true one is.
        return inverse, error, (raised * jnp.diagonal(inverse) < 1.5).all()

    if on_accelerator():  # a few attempts at once, since a loop would make the host wait
        inverses, errors, are_sound = jax.vmap(attempt)(epsilon * jnp.array(_GROWTHS, gram.dtype))
        first = jnp.argmax(are_sound.at[-1].set(True))
        inverse, error = inverses[first], errors[first]
    else:
        start = identity, jnp.asarray(epsilon / 8, gram.dtype), jnp.bool_(False)
        inverse, error, _ = jax.lax.while_loop(
            lambda state: ~state[2] & (state[1] < 1e6), lambda state: attempt(8 * state[1]), start
        )
    return inverse, jnp.maximum(ridges, _FLOOR * error), _NOISE * error


def from_rows(rows: jax.Array, ridge: jax.Array, context: jax.Array | None) -> Uniqueness:
    """Scores from the gradients themselves, (B, P).

    For P < B, where their Gram matrix is singular.
    """
    (size, parameters), squares = rows.shape, jnp.square(rows).sum(axis=1)
    context = jnp.ones(size, bool) if context is None else context
    stacked = jnp.concatenate(
        [
            jnp.where(context[:, None], rows, 0),
            jnp.sqrt(ridge) * jnp.eye(parameters, dtype=rows.dtype),
        ]
    )
    # With large rows first, QR keeps the small ones' digits.
    order = jnp.argsort(-jnp.abs(stacked).max(axis=1))
    basis, upper = jnp.linalg.qr(stacked[order], mode="complete")
    basis = basis[jnp.argsort(order)][:size]
    # The leverage h and 1 − h each come from their own sum: a subtraction would lose one of them.
    whitened = solve_triangular(upper[:parameters], rows.T, trans="T").T
    left_over = jnp.where(context, jnp.square(basis[:, parameters:]).sum(axis=1), 1)
    scores = jnp.square(whitened).sum(axis=1) / left_over
    coefficients = einsum("ip,jp->ij", whitened, basis[:, :parameters]) / left_over[:, None]
    coefficients = jnp.where(jnp.eye(size, dtype=bool), 1, coefficients)
    error = _FLOOR * jnp.finfo(rows.dtype).eps
    # Rounding moves a residual in any direction. This bounds the gain of each leave-one-out
    # inverse.
    root = solve_triangular(upper[:parameters], jnp.eye(parameters, dtype=rows.dtype))
    gain = (
        jnp.square(root).sum()
        + jnp.square(einsum("ip,qp->iq", whitened, root)).sum(axis=1) / left_over
    )
    noise = jnp.square(error * coefficients) @ squares * jnp.minimum(gain, 1 / ridge)
    return Uniqueness(scores, ~(noise + 2 * jnp.sqrt(noise * scores) <= TOLERANCE * scores))
