"""`lax.ragged_dot` over a batch of examples that share its weights, which JAX has no rule for."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core


def expert_of_each_row(sizes: jax.Array, rows: int) -> jax.Array:
    """Rows past the last group get `len(sizes)`."""
    return (jnp.arange(rows)[:, None] >= jnp.cumsum(sizes)[None]).sum(axis=1)


def maps_rows(equation: core.JaxprEqn) -> bool:
    """Whether this is a ragged product of a matrix, each of whose rows meets one expert."""
    if (
        equation.primitive.name != "ragged_dot_general"
        or equation.params["group_offset"] is not None
    ):
        return False
    numbers: Any = equation.params["ragged_dot_dimension_numbers"]
    (summed, _), (blocks, _) = numbers.dot_dimension_numbers
    ranks = [getattr(atom.aval, "ndim", 0) for atom in equation.invars]
    return ranks == [2, 3, 1] and (*numbers.lhs_ragged_dimensions, *summed, *blocks) == (0, 1)


def over_examples(
    product: Callable[..., jax.Array], size: int, batched: Sequence[bool], *operands: jax.Array
) -> jax.Array:
    """One ragged product for all the examples' rows, sorted by expert.

    The weights are not batched.
    """
    rows, weights, sizes = operands
    rows, sizes = (
        x if own else jnp.broadcast_to(x, (size, *x.shape))
        for x, own in zip((rows, sizes), batched[::2], strict=True)
    )
    experts = jax.vmap(expert_of_each_row, (0, None))(sizes, rows.shape[1]).ravel()
    order = jnp.argsort(experts)
    # Counted from the rows, so that no example's sizes can move another's rows to the wrong expert.
    totals = jnp.bincount(experts, length=sizes.shape[1]).astype(sizes.dtype)
    results = product(jax.lax.collapse(rows, 0, 2)[order], weights, totals)[jnp.argsort(order)]
    return jnp.where((experts < len(totals))[:, None], results, 0).reshape(*rows.shape[:2], -1)
