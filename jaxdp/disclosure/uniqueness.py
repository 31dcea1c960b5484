"""GNQ for one batch (Abdelghafar, Aliakbarpour and Jermaine, arXiv 2510.10902)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdp.disclosure import diagonal, pseudo_inverse, regression
from jaxdp.disclosure.regression import Uniqueness
from jaxdp.errors import InputError, spelt
from jaxdp.gradients.per_example import (
    PerExampleGrads,
    as_per_example,
    count_parameters,
    counted_rows,
    gram_keeping_sum,
    weighted_leaves,
)

FORMS = ("exact", "pseudo_inverse", "diagonal")
MOST_ROWS = 8192
LARGEST_SCORE = 1e30  # leaves room to sum a run's scores in float32


def gnq(
    grads: Any, ridge: float = 1e-2, *, form: str = "exact", context: ArrayLike | None = None
) -> jax.Array:
    """Each example's gradient uniqueness, (B,): gⱼᵀ (Σ_{k≠j} gₖgₖᵀ + λI)⁻¹ gⱼ, over all parameters.

    A high score means that the rest of the batch cannot explain the example's gradient. Scores
    come from raw data, so they are sensitive, and they are no formal guarantee.

    Guarantee: every score is finite and non-negative. Masked and non-finite rows score 0.

    Args:
        grads: `PerExampleGrads`, or a pytree whose leaves have shape (B, *param.shape).
        ridge: λ.
        form: "exact"; "pseudo_inverse", of the sum with no ridge; or "diagonal", of the sum alone.
        context: which rows enter the sum, (B,). The others, such as examples that were not trained
            on, are scored against those and change no other score. By default all rows enter.

    Returns:
        The scores, (B,).

    Example:
        >>> scores = gnq(jnp.array([[1.0, 0, 0], [1, 0, 0], [0, 1, 0]]))
        >>> [round(score, 2) for score in scores.tolist()]
        [0.99, 0.99, 100.0]
    """
    return gnq_details(grads, ridge, form=form, context=context).scores


def gnq_details(
    grads: Any, ridge: float = 1e-2, *, form: str = "exact", context: ArrayLike | None = None
) -> Uniqueness:
    """Like `gnq`, and also says which scores are limited by rounding.

    Args:
        grads, ridge, form, context: as for `gnq`.

    Returns:
        `(scores, limited)`, each (B,).

    Example:
        >>> scores, limited = jaxdp.gnq_details(jnp.eye(2), ridge=1.0)
        >>> scores.round(2).tolist(), limited.tolist()
        ([1.0, 1.0], [False, False])
    """
    return score_batch(as_per_example(grads), ridge, form, context)[0]


def check_settings(ridge: float, form: str) -> None:
    if form not in FORMS:
        raise InputError(f"form={form} is unknown. Use one of: {', '.join(FORMS)}.")
    if not isinstance(ridge, jax.core.Tracer) and not 1e-15 <= float(ridge) <= 1e15:
        raise InputError(
            f"{spelt('ridge')}={ridge} is out of range. Use a number from 1e-15 to 1e15."
        )


def check_batch_size(rows: int) -> None:
    if rows > MOST_ROWS:
        raise InputError(
            f"{spelt('batch_size')}={rows} is too large for GNQ, which compares every pair. "
            f"Use at most {MOST_ROWS}."
        )


def score_batch(
    grads: PerExampleGrads, ridge: float, form: str, context: ArrayLike | None
) -> tuple[Uniqueness, PerExampleGrads]:
    """The scores, and the same gradients with whatever of the work their mean can reuse."""
    check_settings(ridge, form)
    shape = counted_rows(grads).shape
    if form != "diagonal":
        check_batch_size(shape[0])
    if context is not None and jnp.shape(jnp.asarray(context)) != shape:
        raise InputError(
            f"context has shape {jnp.shape(jnp.asarray(context))}. "
            f"Give one flag per example: {shape}."
        )
    return _score(
        grads, ridge, form, None if context is None else jnp.asarray(context).astype(bool)
    )


@functools.partial(jax.jit, static_argnames="form")
def _score(
    grads: PerExampleGrads, ridge: float, form: str, context: jax.Array | None
) -> tuple[Uniqueness, PerExampleGrads]:
    norms = grads.norms()
    ridge_value = jnp.asarray(ridge, norms.dtype)
    # A gradient too large to square is as exposed as can be, and would spoil the others' scores.
    huge = norms > jnp.sqrt(jnp.finfo(norms.dtype).max) / MOST_ROWS
    if form == "diagonal":
        inside = ~huge if context is None else context & ~huge
        found = Uniqueness(
            diagonal.scores(weighted_leaves(grads), ridge_value, inside), jnp.zeros_like(huge)
        )
    elif form == "exact" and 0 < count_parameters(grads) < len(norms):
        rows = jnp.concatenate(
            [leaf.form().reshape(len(norms), -1) for leaf in weighted_leaves(grads)], axis=1
        )
        found = regression.from_rows(jnp.where(huge[:, None], 0, rows), ridge_value, context)
    else:
        gram, grads = gram_keeping_sum(grads)
        huge |= ~jnp.isfinite(jnp.diagonal(gram))
        gram = jnp.where(huge[:, None] | huge[None, :], 0, gram)
        exact = form == "exact"
        found = (
            regression.from_gram(gram, ridge_value, context)
            if exact
            else pseudo_inverse.from_gram(gram, context)
        )
    capped = huge | ~(found.scores < LARGEST_SCORE)
    scores = jnp.where(norms > 0, jnp.where(capped, LARGEST_SCORE, found.scores), 0)
    return Uniqueness(scores, (found.limited | capped) & (norms > 0)), grads
