"""`per_example_grad`: one forward and one backward pass, cut short at the weights' products."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdp.devices.mesh import refuse_explicit_axes, split_rows, splits_parameters
from jaxdp.gradients import building
from jaxdp.gradients.analysis import Analysis, LeafAnalysis, Loss, analyze, trainable
from jaxdp.gradients.leaves import Leaf, ReplayedLeaf
from jaxdp.gradients.per_example import PerExampleGrads, assemble, count_rows
from jaxdp.gradients.provenance import provenance
from jaxdp.gradients.replay import Replay
from jaxdp.gradients.separation import are_batched
from jaxdp.gradients.walk import Scalars


def per_example_value_and_grad(
    loss: Loss, has_aux: bool = False, *, two_passes: bool = False
) -> Callable[..., tuple[Any, PerExampleGrads]]:
    """Like `per_example_grad`, and also gives each example's loss.

    Args:
        loss, two_passes: as for `per_example_grad`.
        has_aux: whether `loss` returns `(value, aux)`.

    Returns:
        A function that gives `(losses, grads)`, or `((losses, aux), grads)`. Losses are zero in
        masked rows. Neither they nor `aux` are private.

    Example:
        >>> value_and_grad = jaxdp.per_example_value_and_grad(lambda w, x: w * x)
        >>> losses, grads = value_and_grad(jnp.array(2.0), jnp.array([1.0, 3.0]))
        >>> losses.tolist(), grads.norms().tolist()
        ([2.0, 6.0], [1.0, 3.0])
    """

    def value_and_grad(
        params: Any,
        batch: Any,
        *shared: Any,
        mask: ArrayLike | None = None,
        ids: ArrayLike | None = None,
    ) -> tuple[Any, PerExampleGrads]:
        refuse_explicit_axes((params, batch))
        size, like = count_rows(batch, "the batch"), trainable(params)
        traced: list[tuple[Analysis, Replay]] = []

        def one_example(example: Any) -> tuple[Any, Any]:
            analysis = analyze(loss, has_aux, params, example, shared, two_passes)
            traced.append((analysis, Replay(analysis.leaves)))
            return _run(*traced[0], example)

        (value, parts, own_residuals), (arrays, shared_residuals) = jax.vmap(
            one_example, out_axes=(0, None)
        )(batch)
        if splits_parameters():  # the compiler might otherwise move the activations to the weights
            parts = split_rows(parts)
        ((analysis, replay),) = traced
        leaves = list(map(_leaf, analysis.leaves, parts, arrays))
        # The loss reads these too, whether they are shared or closed over.
        read = [*jax.tree.leaves(shared), *analysis.program.constants.values()]
        source = provenance(batch, like, read, is_marked=mask is not None)
        second_pass = (
            jax.tree_util.Partial(replay.second_pass, own_residuals, shared_residuals)
            if replay.norms
            else None
        )
        grads = assemble(leaves, like, size, mask, ids, source, second_pass, analysis.biases)
        losses = value[0] if has_aux else value
        if mask is not None:
            losses = jnp.where(jnp.asarray(mask).astype(bool), losses, 0)
        return ((losses, value[1]) if has_aux else losses), grads

    return value_and_grad


def per_example_grad(loss: Loss, *, two_passes: bool = False) -> Callable[..., PerExampleGrads]:
    """Turns the loss of one example into a function that gives a batch's per-example gradients.

    Args:
        loss: `loss(params, example, *shared)`, a scalar. The example has no batch axis. Only the
            floating-point arrays in `params` are differentiated. Nothing in `shared`, or closed
            over, may depend on the batch.
        two_passes: keep no factors of a scan's layers, and go back through it again for the sum.
            That takes about twice the time, and little more memory than a plain step. Such
            gradients give norms and sums, and so can be clipped, but have no `gram` or
            `materialize`.

    Returns:
        `grad_fn(params, batch, *shared, mask=None, ids=None)`. Rows where `mask` is False count
        as absent. `ids` names each row, and is carried along for whoever reads the gradients.

    Example:
        >>> loss = lambda w, x: jnp.sum(x @ w)
        >>> per_example_grad(loss)(jnp.ones((2, 1)), jnp.array([[3.0, 4.0], [0.0, 2.0]])).norms()
        Array([5., 2.], dtype=float32)
    """
    value_and_grad = per_example_value_and_grad(loss, two_passes=two_passes)

    def grad(
        params: Any,
        batch: Any,
        *shared: Any,
        mask: ArrayLike | None = None,
        ids: ArrayLike | None = None,
    ) -> PerExampleGrads:
        return value_and_grad(params, batch, *shared, mask=mask, ids=ids)[1]

    return grad


def _run(analysis: Analysis, replay: Replay, example: Any) -> tuple[Any, Any]:
    """One example's loss, parts of each leaf and residuals, and then the parts and residuals that
    all share.
    """
    program, inputs = analysis.program, jax.tree.leaves(example)
    wanted = [
        (replay.norms[index], [atom for atom, _ in _scalars(leaf)])
        if leaf.loop
        else building.wanted(leaf)
        for index, leaf in enumerate(analysis.leaves)
    ]
    atoms, structure = jax.tree.flatten((analysis.value, wanted, replay.residuals))
    given = dict(zip(program.inputs, analysis.weights + inputs, strict=True))
    value, found, residuals = jax.tree.unflatten(structure, program.evaluate(atoms, given))
    read = [
        (own, ()) if leaf.loop else building.read(leaf, own)
        for leaf, own in zip(analysis.leaves, found, strict=True)
    ]
    parts, arrays = zip(*read, strict=True)
    kinds = list(
        zip(residuals, are_batched(residuals, inputs[0]) if residuals else [], strict=True)
    )
    own = [x if is_own else None for x, is_own in kinds]
    shared = [None if is_own else x for x, is_own in kinds]
    return (value, parts, own), (arrays, shared)


def _leaf(analysis: LeafAnalysis, parts: Any, shared: Any) -> Leaf:
    if not (analysis.loop and analysis.decomposition):
        return building.build(analysis, parts, shared)
    norms, numbers = parts
    scale = jnp.ones(len(norms), norms.dtype)
    for (_, power), number in zip(_scalars(analysis), numbers, strict=True):
        scale *= number.astype(norms.dtype).ravel() ** power
    return ReplayedLeaf(norms, scale, analysis.decomposition.layout)


def _scalars(leaf: LeafAnalysis) -> Scalars:
    """What multiplies a replayed leaf's gradient after the scan. All its products have the same."""
    return leaf.decomposition.products[0].scalars if leaf.decomposition else ()
