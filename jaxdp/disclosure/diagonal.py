"""The paper's diagonal approximation: Σₚ gⱼₚ² / (Σ_{k≠j} gₖₚ² + λ).

It has no form in terms of factors, so gradients are formed one example at a time, twice.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdp.gradients.leaves import KeptLeaf, MappedLeaf


class _Squares(NamedTuple):
    """Each parameter's sum of squares.

    The largest is kept apart: subtracting it would lose the rest.
    """

    largest: jax.Array
    owner: jax.Array
    rest: jax.Array


def scores(
    leaves: Sequence[KeptLeaf | MappedLeaf], ridge: jax.Array, context: jax.Array
) -> jax.Array:
    return jnp.asarray(
        sum(_leaf_scores(leaf, ridge, context).astype(ridge.dtype) for leaf in leaves)
    )


def _leaf_scores(leaf: KeptLeaf | MappedLeaf, ridge: jax.Array, context: jax.Array) -> jax.Array:
    indices = jnp.arange(len(context), dtype=jnp.int32)

    def add(total: _Squares, index: jax.Array) -> tuple[_Squares, None]:
        own = jnp.where(context[index], jnp.square(leaf.example(index)), 0)
        owner = jnp.where(own > total.largest, index, total.owner)
        return _Squares(
            jnp.maximum(own, total.largest), owner, total.rest + jnp.minimum(own, total.largest)
        ), None

    zeros = jnp.zeros(jax.eval_shape(leaf.example, indices[0]).shape, leaf.dtype)
    total, _ = jax.lax.scan(
        add, _Squares(zeros, jnp.full(zeros.shape, -1, jnp.int32), zeros), indices
    )

    def score(index: jax.Array) -> jax.Array:
        own = jnp.square(leaf.example(index))
        others = total.largest + jnp.maximum(total.rest - jnp.where(context[index], own, 0), 0)
        return (
            own / (jnp.where(total.owner == index, total.rest, others) + ridge.astype(own.dtype))
        ).sum()

    return jax.lax.map(score, indices)
