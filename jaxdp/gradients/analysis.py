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


@dataclasses.dataclass(frozen=True)
class Analysis:
    program: Program
    arguments: dict[Atom, Any]
    value: Any  # the atoms of the loss, or of (loss, aux)
    leaves: list[LeafAnalysis]


def _is_trainable(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return False
    if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        raise InputError("Complex parameters are not supported. Store their real and imaginary parts.")
    return bool(jnp.issubdtype(leaf.dtype, jnp.floating))


def trainable(params: Any) -> Any:
    """`params` with None in place of every leaf that is not a floating-point array."""
    kept = jax.tree.map(lambda leaf: jnp.asarray(leaf) if _is_trainable(leaf) else None, params)
    if not jax.tree.leaves(kept):
        raise InputError("params holds no floating-point array. Pass the trainable weights as the first argument.")
    return kept


def analyze(loss: Loss, has_aux: bool, params: Any, example: Any, shared: Sequence[Any]) -> Analysis:
    leaves, structure = jax.tree.flatten(params)
    weights = [leaf for leaf in leaves if _is_trainable(leaf)]

    def loss_of_weights(weights: list[jax.Array], example: Any) -> Any:
        remaining = iter(weights)
        merged = jax.tree.unflatten(structure, [next(remaining) if _is_trainable(leaf) else leaf for leaf in leaves])
        with refusing_nnx_updates(merged):
            return loss(merged, example, *shared)

    with refusing_batch_statistics():
        trace = jax.make_jaxpr(jax.value_and_grad(loss_of_weights, has_aux=has_aux), return_shape=True)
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
    in_format |= {index: formats.FULL for index in found if gradients[index].aval.dtype == jnp.float64}
    choices.update(zip(found, routes.choose(list(found.values()), list(in_format.values())), strict=True))
    kept = {index: parts for index, parts in found.items() if not _is_formed_in_loop(parts, choices[index])}
    arguments = dict(zip(program.inputs, weights + jax.tree.leaves(example), strict=True))
    analyses = [
        LeafAnalysis(gradient, kept.get(index), choices[index], in_format.get(index, formats.FULL))
        for index, gradient in enumerate(gradients)
    ]
    return Analysis(program, arguments, value, analyses)


def _formats(leaves: Sequence[Decomposition]) -> list[formats.Format]:
    """Each leaf's is the widest that its products use. A table that is only looked up follows the whole model."""
    own = [[product.format for product in leaf.products if product.format] for leaf in leaves]
    model = formats.widest(format for listed in own for format in listed)
    return [formats.widest(listed) if listed else model for listed in own]


def _is_formed_in_loop(found: Decomposition, choice: routes.Choice) -> bool:
    """The scan's own products form a layer at a time, and stack no factors. Its convolutions would be slow."""
    convolves = any(product.kind == "convolution" for product in found.products)
    return found.layers is not None and choice.route is routes.Route.FORMED and not convolves
