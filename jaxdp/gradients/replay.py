"""Two backward passes through a scan, so that only one layer's factors are held at a time.

The first takes each layer's norms. The second works the factors out again, and adds them up with the clip weights.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdp.devices.mesh import split_rows, splits_parameters
from jaxdp.gradients import building
from jaxdp.gradients.analysis import LeafAnalysis
from jaxdp.gradients.conditioning import measure_alone
from jaxdp.gradients.factors import Left
from jaxdp.gradients.leaves import KeptLeaf, MappedLeaf, ReplayedLeaf
from jaxdp.gradients.products import Product
from jaxdp.gradients.program import Atom, Program
from jaxdp.gradients.rounding import working_dtype
from jaxdp.gradients.sums import capped_sum


class Passes(NamedTuple):
    """One leaf's places in the program. Each has a row for each step of the scan."""

    norms: Atom  # what the first pass gives
    weights: core.Var  # what the second takes
    bounds: core.Var
    total: Atom  # and what it gives


def add_passes(leaf: LeafAnalysis) -> Passes:
    """For a leaf that has a `loop`."""
    loop, found = leaf.loop, leaf.decomposition
    assert loop is not None
    assert found is not None
    products = tuple(_in_one_step(product, loop.length) for product in found.products)
    layout = found.layout.of_one_layer(loop.length)
    step = dataclasses.replace(leaf, decomposition=dataclasses.replace(found, layout=layout, products=products))
    stacks, structure = jax.tree.flatten(building.wanted(step))

    def build(operands: Sequence[jax.Array]) -> KeptLeaf:
        parts, shared = jax.vmap(functools.partial(building.read, step), out_axes=(0, None))(
            jax.tree.unflatten(structure, operands)
        )
        built = building.build(step, split_rows(parts) if splits_parameters() else parts, shared)
        assert not isinstance(built, MappedLeaf)
        return built

    def norms_of(*operands: jax.Array) -> jax.Array:
        return jnp.stack(measure_alone(build(operands))[1], axis=1)

    def sum_of(*rows: jax.Array) -> jax.Array:
        *operands, weights, bounds = rows
        return capped_sum(build(operands), weights, bounds)

    row_of_numbers = jax.core.ShapedArray((loop.length,), working_dtype(leaf.gradient.aval.dtype))
    weights, bounds = core.Var(row_of_numbers), core.Var(row_of_numbers)
    norms = loop.map_rows(_given_the_batch(norms_of, is_summed=False), stacks)
    total = loop.map_rows(_given_the_batch(sum_of, is_summed=True), stacks, [weights, bounds])
    return Passes(norms, weights, bounds, total)


def second_pass(
    program: Program, passes: Mapping[int, Passes], weights: list[Any], batch: Any
) -> jax.tree_util.Partial:
    """A function from weighted `ReplayedLeaf`s, by their numbers, to their sums. Its arrays pass through `jit`."""

    def run(weights: list[Any], batch: Any, constants: list[Any], leaves: dict[int, ReplayedLeaf]) -> dict[int, Any]:
        def of_example(example: Any, own: dict[int, tuple[jax.Array, jax.Array]]) -> list[jax.Array]:
            given = dict(zip(program.inputs, weights + jax.tree.leaves(example), strict=True))
            given |= zip(program.constants, constants, strict=True)
            for index, (weight, bounds) in own.items():
                given |= {passes[index].weights: jnp.full_like(bounds, weight), passes[index].bounds: bounds}
            return program.evaluate([passes[index].total for index in leaves], given)

        of_rows = {index: (leaf.scale, leaf.bounds) for index, leaf in leaves.items()}
        return dict(zip(leaves, jax.vmap(of_example, out_axes=None)(batch, of_rows), strict=True))

    return jax.tree_util.Partial(run, weights, batch, list(program.constants.values()))


def _in_one_step(product: Product, steps: int) -> Product:
    """The same product, read from one row of each operand. Only a scan within the scan leaves it several layers."""
    layers = (product.layers or steps) // steps

    def read(*rows: jax.Array) -> tuple[Left, jax.Array]:
        factors = product.read(*(row[None] for row in rows))
        return factors if layers > 1 else jax.tree.map(lambda array: array[0], factors)

    return dataclasses.replace(product, read=read, layers=layers if layers > 1 else None)


def _given_the_batch(function: Callable[..., jax.Array], is_summed: bool) -> Callable[..., jax.Array]:
    """A function of one example that, under `vmap`, calls `function` once on all of them."""

    @jax.custom_batching.custom_vmap
    def of_example(*arrays: jax.Array) -> jax.Array:
        result = function(*(array[None] for array in arrays))
        return result if is_summed else result[0]

    @of_example.def_vmap
    def _(size: int, batched: Sequence[bool], *arrays: jax.Array) -> tuple[jax.Array, bool]:
        pairs = zip(arrays, batched, strict=True)
        return function(*(x if own else jnp.broadcast_to(x, (size, *x.shape)) for x, own in pairs)), not is_summed

    return of_example
