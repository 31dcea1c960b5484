"""`per_example_grad`: one forward and one backward pass, cut short at the weights' products."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdp.devices.mesh import refuse_explicit_axes, split_rows, splits_parameters
from jaxdp.gradients.analysis import Analysis, LeafAnalysis, Loss, analyze, trainable
from jaxdp.gradients.factors import Offset, Term, merge_terms
from jaxdp.gradients.layout import Layout
from jaxdp.gradients.leaves import DenseLeaf, FactoredLeaf, Leaf, StackedLeaf, suits_kernels
from jaxdp.gradients.per_example import PerExampleGrads, assemble, count_rows
from jaxdp.gradients.program import Atom
from jaxdp.gradients.provenance import provenance
from jaxdp.gradients.rounding import working_dtype
from jaxdp.gradients.routes import Route
from jaxdp.gradients.walk import Scalars


def per_example_value_and_grad(loss: Loss, has_aux: bool = False) -> Callable[..., tuple[Any, PerExampleGrads]]:
    """Like `per_example_grad`, but the function returns `(losses, grads)`.

    With `has_aux`, `loss` returns `(value, aux)` and the function `((losses, aux), grads)`.
    Losses are zero in masked rows. Neither they nor `aux` are private.
    """

    def value_and_grad(
        params: Any, batch: Any, *shared: Any, mask: ArrayLike | None = None, ids: ArrayLike | None = None
    ) -> tuple[Any, PerExampleGrads]:
        refuse_explicit_axes((params, batch))
        size, like = count_rows(batch, "the batch"), trainable(params)
        analyses: list[LeafAnalysis] = []
        read: list[Any] = []  # by the loss, whether shared or closed over

        def one_example(example: Any) -> tuple[Any, Any, Any]:
            analysis = analyze(loss, has_aux, params, example, shared)
            analyses.extend(analysis.leaves)
            read.extend(analysis.program.constants.values())
            return _run(analysis)

        value, parts, matrices = jax.vmap(one_example, out_axes=(0, 0, None))(batch)
        if splits_parameters():  # the compiler might otherwise move the activations to the weights
            parts = split_rows(parts)
        leaves = list(map(_build_leaf, analyses, parts, matrices))
        source = provenance(batch, like, [*jax.tree.leaves(shared), *read], is_marked=mask is not None)
        grads = assemble(leaves, like, size, mask, ids, source)
        losses = value[0] if has_aux else value
        if mask is not None:
            losses = jnp.where(jnp.asarray(mask).astype(bool), losses, 0)
        return ((losses, value[1]) if has_aux else losses), grads

    return value_and_grad


def per_example_grad(loss: Loss) -> Callable[..., PerExampleGrads]:
    """Turns the loss of one example into a function that gives a batch's per-example gradients.

    Args:
        loss: `loss(params, example, *shared)`, a scalar. The example has no batch axis. Only the
            floating-point arrays in `params` are differentiated. Nothing in `shared`, or closed
            over, may depend on the batch.

    Returns:
        `grad_fn(params, batch, *shared, mask=None, ids=None)`. Rows where `mask` is False count
        as absent. `ids` names each row, and is carried along for whoever reads the gradients.

    Example:
        >>> loss = lambda w, x: jnp.sum(x @ w)
        >>> per_example_grad(loss)(jnp.ones((2, 1)), jnp.array([[3.0, 4.0], [0.0, 2.0]])).norms()
        Array([5., 2.], dtype=float32)
    """
    value_and_grad = per_example_value_and_grad(loss)

    def grad(
        params: Any, batch: Any, *shared: Any, mask: ArrayLike | None = None, ids: ArrayLike | None = None
    ) -> PerExampleGrads:
        return value_and_grad(params, batch, *shared, mask=mask, ids=ids)[1]

    return grad


def _run(analysis: Analysis) -> tuple[Any, Any, Any]:
    """One example's loss, its parts of each leaf's gradient, and the parts all examples share."""
    atoms, structure = jax.tree.flatten((analysis.value, [_wanted(leaf) for leaf in analysis.leaves]))
    value, operands = jax.tree.unflatten(structure, analysis.program.evaluate(atoms, analysis.arguments))
    parts, matrices = zip(*map(_read, analysis.leaves, operands), strict=True)
    return value, parts, matrices


def _wanted(leaf: LeafAnalysis) -> Any:
    if leaf.decomposition is None:
        return leaf.gradient

    def atoms(scalars: Scalars) -> list[Atom]:
        return [atom for atom, _ in scalars]

    return (
        [(product.operands, atoms(product.scalars)) for product in leaf.decomposition.products],
        [(shared.atom, atoms(shared.scalars)) for shared in leaf.decomposition.shared],
    )


def _read(leaf: LeafAnalysis, values: Any) -> tuple[Any, Any]:
    found = leaf.decomposition
    if found is None:
        return jnp.asarray(values), ()
    dtype = working_dtype(leaf.gradient.aval.dtype)

    def widen(value: ArrayLike) -> jax.Array:
        value = jnp.asarray(value)
        return value.astype(dtype) if jnp.issubdtype(value.dtype, jnp.floating) else value

    def as_factor(value: ArrayLike) -> jax.Array:
        value = jnp.asarray(value)
        return value if value.dtype == leaf.format.storage(dtype) else widen(value)

    def scale(scalars: Scalars, numbers: list[ArrayLike]) -> jax.Array:
        result = jnp.ones(() if found.layers is None else found.layers, dtype)
        for (_, power), number in zip(scalars, numbers, strict=True):
            result *= widen(number).reshape(()) ** power
        return result

    terms, scales, matrices = [], [], []
    for product, (operands, numbers) in zip(found.products, values[0], strict=True):
        terms.append(Term(*product.read(*map(as_factor, operands)), scale(product.scalars, numbers)))
    for shared, (array, numbers) in zip(found.shared, values[1], strict=True):
        scales.append(scale(shared.scalars, numbers))
        matrices.append(found.layout.from_digits(widen(array), shared.digits))
    if not terms and not matrices:  # an unused weight
        scales, matrices = [jnp.zeros((), dtype)], [jnp.zeros(found.layout.shape, dtype)]
    return (terms, scales), matrices


def _build_leaf(analysis: LeafAnalysis, parts: Any, matrices: Any) -> Leaf:
    if analysis.decomposition is None:
        return DenseLeaf.of(parts)
    (terms, scales), route, format = parts, analysis.choice.route, analysis.format
    layout, layers = analysis.decomposition.layout, analysis.decomposition.layers

    def build(layout: Layout, terms: list[Term], scales: list[jax.Array], matrices: list[jax.Array]) -> FactoredLeaf:
        merged, offsets = merge_terms(terms), tuple(map(Offset.of, matrices, scales))
        if route is Route.KERNEL and len(merged) == 1 and suits_kernels(merged[0], format) and not offsets:
            # Its product is the gradient however it is rounded, so only the storage's format matters.
            stored = merged[0].map_factors(lambda factor: factor.astype(format.storage(factor.dtype)))
            return FactoredLeaf((stored,), (), layout, route, format)
        rounded = tuple(term.map_factors(format.round) for term in merged)
        return FactoredLeaf(rounded, offsets, layout, Route.CHUNKED if route is Route.KERNEL else route, format)

    if layers is None:
        leaf: Leaf = build(layout, terms, scales, matrices)
    else:
        one = layout.of_one_layer(layers)
        matrices = [stack.reshape(layers, *one.shape) for stack in matrices]
        leaf = StackedLeaf.of(jax.vmap(functools.partial(build, one), (1, 1, 0))(terms, scales, matrices), layout)
    return DenseLeaf.of(leaf.form(), layout) if route is Route.FORMED else leaf
