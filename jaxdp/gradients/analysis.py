"""Traces one example's gradient, and decides for each leaf what to keep of it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.errors import InputError
from jaxdp.gradients import formats, routes
from jaxdp.gradients.adapters import refusing_batch_statistics, refusing_nnx_updates
from jaxdp.gradients.batch_norms import refuse_batch_norm
from jaxdp.gradients.factors import Bias
from jaxdp.gradients.loops import Loop
from jaxdp.gradients.products import NotFactoredError
from jaxdp.gradients.program import Atom, Program
from jaxdp.gradients.walk import Decomposition, Walker

Loss: TypeAlias = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class LeafAnalysis:
    gradient: Atom
    decomposition: Decomposition | None
    choice: routes.Choice
    format: formats.Format
    # Whether `gradient` is a row for each step of a scan, in the format's storage.
    is_stack: bool = False
    loop: Loop | None = None  # the scan to go back through twice, in place of keeping its factors


@dataclasses.dataclass(frozen=True)
class Analysis:
    program: Program
    weights: list[Any]  # the values of its first inputs. The example's follow.
    value: Any  # the atoms of the loss, or of (loss, aux)
    leaves: list[LeafAnalysis]
    biases: tuple[Bias, ...]


def _is_trainable(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return False
    if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        raise InputError(
            "Complex parameters are not supported. Store their real and imaginary parts."
        )
    return bool(jnp.issubdtype(leaf.dtype, jnp.floating))


def trainable(params: Any) -> Any:
    """`params` with None in place of every leaf that is not a floating-point array."""
    kept = jax.tree.map(lambda leaf: jnp.asarray(leaf) if _is_trainable(leaf) else None, params)
    if not jax.tree.leaves(kept):
        raise InputError(
            "params holds no floating-point array. "
            "Pass the trainable weights as the first argument."
        )
    return kept


def analyze(
    loss: Loss,
    has_aux: bool,
    params: Any,
    example: Any,
    shared: Sequence[Any],
    two_passes: bool = False,
) -> Analysis:
    leaves, structure = jax.tree.flatten(params)
    weights = [leaf for leaf in leaves if _is_trainable(leaf)]

    def loss_of_weights(weights: list[jax.Array], example: Any) -> Any:
        remaining = iter(weights)
        merged = jax.tree.unflatten(
            structure, [next(remaining) if _is_trainable(leaf) else leaf for leaf in leaves]
        )
        with refusing_nnx_updates(merged):
            return loss(merged, example, *shared)

    with refusing_batch_statistics():
        trace = jax.make_jaxpr(
            jax.value_and_grad(loss_of_weights, has_aux=has_aux), return_shape=True
        )
        traced, shapes = trace(weights, example)
    program = Program.flatten(traced)
    value, gradients = jax.tree.unflatten(jax.tree.structure(shapes), program.outputs)
    refuse_batch_norm(program, program.inputs[len(weights) :], program.outputs[:1])
    walker = Walker(program, program.inputs[len(weights) :])
    found: dict[int, Decomposition] = {}
    choices: dict[int, routes.Choice] = {}
    for index, gradient in enumerate(gradients):
        try:
            found[index] = walker.decompose(gradient)
        except NotFactoredError as obstacle:
            choices[index] = routes.dense(gradient.aval.size, str(obstacle))
    in_format = dict(zip(found, _formats(list(found.values())), strict=True))
    in_format |= {
        index: formats.FULL for index in found if gradients[index].aval.dtype == jnp.float64
    }
    choices.update(
        zip(
            found,
            routes.choose(list(found.values()), list(in_format.values()), two_passes),
            strict=True,
        )
    )
    analyses = [
        LeafAnalysis(gradient, found.get(index), choices[index], in_format.get(index, formats.FULL))
        for index, gradient in enumerate(gradients)
    ]
    if two_passes:
        analyses = [
            dataclasses.replace(leaf, loop=_loop_of(leaf.decomposition, walker))
            for leaf in analyses
        ]
    analyses = [
        _formed_in_loop(leaf, walker) if _is_formed_in_loop(leaf) else leaf for leaf in analyses
    ]
    return Analysis(program, weights, value, analyses, _biases(analyses, walker))


def _biases(leaves: Sequence[LeafAnalysis], walker: Walker) -> tuple[Bias, ...]:
    factors: dict[int, tuple[int, bool]] = {}
    for index, leaf in enumerate(leaves):
        found = leaf.decomposition
        if (
            not found
            or found.layers
            or found.recipe
            or [product.kind for product in found.products] != ["matmul"]
        ):
            continue
        (product,) = found.products
        if product.positions == found.layout.shape[0] == 1 and len(product.operands) == 2:
            left, right = product.operands[::-1] if product.is_transposed else product.operands
            factors |= {
                id(walker.before_reshapes(left)): (index, True),
                id(walker.before_reshapes(right)): (index, False),
            }
    dense = {
        index: id(walker.before_reshapes(leaf.gradient))
        for index, leaf in enumerate(leaves)
        if not leaf.decomposition
    }
    return tuple(
        Bias(index, *factors[source]) for index, source in dense.items() if source in factors
    )


def _loop_of(found: Decomposition | None, walker: Walker) -> Loop | None:
    """The scan, if each of its steps has all that its own layer's gradient is made of."""
    if found is None or found.shared or not found.products:
        return None
    scalars = {
        tuple((id(atom), power) for atom, power in product.scalars) for product in found.products
    }
    if len(scalars) > 1 or not all(product.has_layer_per_step for product in found.products):
        return None
    return walker.loop_of([atom for product in found.products for atom in product.operands])


def _formats(leaves: Sequence[Decomposition]) -> list[formats.Format]:
    """Each leaf's is the widest that its products use.

    A table that is only looked up follows the whole model.
    """
    own = [[product.format for product in leaf.products if product.format] for leaf in leaves]
    model = formats.widest(format for listed in own for format in listed)
    return [formats.widest(listed) if listed else model for listed in own]


def _is_formed_in_loop(leaf: LeafAnalysis) -> bool:
    """The scan's own products form a layer at a time, and stack no factors.

    Its convolutions would be slow.
    """
    found = leaf.decomposition
    if (
        found is None
        or found.layers is None
        or leaf.loop
        or leaf.choice.route is not routes.Route.FORMED
    ):
        return False
    return not any(product.kind == "convolution" for product in found.products)


def _formed_in_loop(leaf: LeafAnalysis, walker: Walker) -> LeafAnalysis:
    """In a narrow format, each layer's gradient is stacked as the product gave it, before the model
    widens it.
    """
    stack, dtype = walker.before_casts(leaf.gradient), leaf.format.storage(jnp.float32)
    loop = walker.loop_of([stack])
    if loop is None or not leaf.format.is_narrow:
        return dataclasses.replace(leaf, decomposition=None)
    narrow = loop.map_rows(lambda layer: jnp.atleast_1d(layer.astype(dtype)), [stack])
    return dataclasses.replace(leaf, gradient=narrow, decomposition=None, is_stack=True)
