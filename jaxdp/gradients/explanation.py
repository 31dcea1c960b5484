"""`explain`: which route each parameter's gradients take, at what cost, and why."""

import dataclasses
from typing import Any, NamedTuple

import jax

from jaxdp.gradients.analysis import Loss, analyze, trainable
from jaxdp.gradients.per_example import count_rows
from jaxdp.gradients.rounding import working_dtype


class Row(NamedTuple):
    leaf: str
    shape: tuple[int, ...]
    route: str
    cost: int  # multiply-adds for the batch's norms and weighted sum, memory traffic included
    memory: int  # bytes kept for the batch
    reason: str


@dataclasses.dataclass(frozen=True)
class Explanation:
    """One row for each differentiated leaf. Prints as a table."""

    rows: tuple[Row, ...]

    def __repr__(self) -> str:
        cells = [("leaf", "shape", "route", "cost", "MiB", "why")] + [
            (
                row.leaf,
                str(row.shape),
                row.route,
                f"{row.cost:.1e}",
                f"{row.memory / 2**20:.2f}",
                row.reason,
            )
            for row in self.rows
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def explain(
    loss: Loss,
    params: Any,
    batch: Any,
    *shared: Any,
    has_aux: bool = False,
    two_passes: bool = False,
) -> Explanation:
    """Reports how `per_example_grad` would treat each parameter.

    It traces `loss`, and runs nothing.

    Args:
        loss, two_passes: as for `per_example_grad`.
        params, batch, shared: what the gradient function would be given. The batch may be shapes
            alone.
        has_aux: as for `per_example_value_and_grad`.

    Returns:
        A row for each parameter, with its route, cost, memory and reason. It prints as a table.

    Example:
        >>> loss = lambda w, x: jnp.sum(jnp.tanh(x @ w))
        >>> jaxdp.explain(loss, jnp.ones((64, 64)), jnp.ones((8, 64))).rows[0].route
        'factored'
    """
    size = count_rows(batch, "the batch")
    example = jax.eval_shape(lambda rows: jax.tree.map(lambda leaf: leaf[0], rows), batch)
    analysis = analyze(loss, has_aux, params, example, shared, two_passes)
    rows = []
    for (path, weight), leaf in zip(
        jax.tree.leaves_with_path(trainable(params)), analysis.leaves, strict=True
    ):
        name = jax.tree_util.keystr(path, simple=True, separator="/") or "params"
        choice = leaf.choice
        memory = size * choice.elements * working_dtype(weight.dtype).itemsize
        row = Row(name, weight.shape, choice.route.value, size * choice.cost, memory, choice.reason)
        if leaf.loop:
            reason = f"{row.reason}; a layer at a time, in two passes"
            row = row._replace(cost=2 * row.cost, memory=memory // leaf.loop.length, reason=reason)
        rows.append(row)
    return Explanation(tuple(rows))
