"""The paper's first form: gⱼᵀ (Σ_{k≠j} gₖgₖᵀ)⁺ gⱼ.

That is ‖c‖² for the shortest c that best fits gⱼ by Σ_{k≠j} cₖgₖ. It ignores the part of gⱼ that
the others do not span, so it is not the limit of the ridge form.
"""

import jax
import jax.numpy as jnp

from jaxdp.disclosure.regression import TOLERANCE, Uniqueness
from jaxdp.gradients.rounding import einsum


def from_gram(gram: jax.Array, context: jax.Array | None) -> Uniqueness:
    squares, identity = jnp.diagonal(gram), jnp.eye(len(gram), dtype=gram.dtype)
    inside = squares > 0 if context is None else context & (squares > 0)
    unit = jnp.where(inside, jax.lax.rsqrt(squares), 0)
    # At a unit diagonal, the rank does not depend on the gradients' sizes.
    values, vectors = jnp.linalg.eigh(
        unit[:, None] * gram * unit[None, :] + identity * ~inside[None, :]
    )
    noise = jnp.finfo(gram.dtype).eps * values[-1]
    null = values < 16 * noise
    dependent = inside & (jnp.square(vectors).sum(axis=1, where=null[None, :]) > 16 * noise)

    # Null vectors come first, so the same columns of the QR basis span the unscaled null space.
    relations = jnp.where(dependent[:, None], unit[:, None] * vectors, 0)
    basis = jnp.where(dependent[:, None] & null[None, :], jnp.linalg.qr(relations)[0], 0)
    onto_null = einsum("ik,jk->ij", basis, basis)
    root = einsum(
        "ik,kj->ij",
        identity - onto_null,
        unit[:, None] * vectors * jnp.where(null, 0, jax.lax.rsqrt(values))[None, :],
    )
    inverse = einsum("ik,jk->ij", root, root)

    # A gradient that the others span has an exact relation with them. The rest have a least-squares
    # fit.
    fits = jnp.where(dependent[:, None], onto_null, inverse)
    fits = jnp.where(
        inside[:, None], fits / jnp.diagonal(fits)[:, None], einsum("ik,kj->ij", gram, inverse)
    )
    scores = jnp.square(fits).sum(axis=1, where=identity == 0)
    # A doubtful direction may be rounding or may be real, and it changes every fit.
    doubtful = (~null & (TOLERANCE * values < noise)).any()
    spread = (
        squares.max(where=dependent, initial=0)
        > squares.min(where=dependent, initial=jnp.inf) / TOLERANCE
    )
    return Uniqueness(scores, jnp.broadcast_to(doubtful | spread, scores.shape))
