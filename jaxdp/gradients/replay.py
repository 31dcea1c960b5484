"""Two backward passes through a scan, so that only one layer's factors are held at a time.

The first takes each layer's norms. The second works the factors out again, and adds them up with
the clip weights.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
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
from jaxdp.gradients.program import Atom
from jaxdp.gradients.rounding import working_dtype
from jaxdp.gradients.sums import capped_sum


class _Passes(NamedTuple):
    """One leaf's places in the program. Each has a row for each step of the scan."""

    norms: Atom  # what the first pass gives
    weights: core.Var  # what the second takes
    bounds: core.Var
    total: Atom  # and what it gives


class Replay:
    """Both passes, for the leaves that have a `loop`. Leaves go by their numbers."""

    def __init__(self, leaves: Sequence[LeafAnalysis]) -> None:
        self._passes = {index: _add_passes(leaf) for index, leaf in enumerate(leaves) if leaf.loop}
        totals = {passes.total for passes in self._passes.values()}
        self._stages = [
            loop.narrowed(totals) for loop in dict.fromkeys(leaf.loop for leaf in leaves) if loop
        ]
        given = {
            atom for passes in self._passes.values() for atom in (passes.weights, passes.bounds)
        }
        read = (
            atom for stage in self._stages for atom in stage.inputs if isinstance(atom, core.Var)
        )
        self.norms = {index: passes.norms for index, passes in self._passes.items()}
        # What the scans start from.
        self.residuals = [atom for atom in dict.fromkeys(read) if atom not in given]

    def second_pass(
        self, own: list[Any], shared: list[Any], leaves: dict[int, ReplayedLeaf]
    ) -> dict[int, jax.Array]:
        """The weighted leaves' sums.

        Each of the `residuals` is in `own`, with a row for each example, or `shared`.
        """

        def of_example(
            own: list[Any], scales: dict[int, jax.Array], bounds: dict[int, jax.Array]
        ) -> dict[int, Any]:
            values = dict(
                zip(
                    self.residuals,
                    (y if x is None else x for x, y in zip(own, shared, strict=True)),
                    strict=True,
                )
            )
            for index, passes in self._passes.items():
                values |= {
                    passes.weights: jnp.full_like(bounds[index], scales[index]),
                    passes.bounds: bounds[index],
                }
            for run, inputs, outputs in self._stages:
                results = run(
                    *(values[atom] if isinstance(atom, core.Var) else atom.val for atom in inputs)
                )
                values |= zip(outputs, results, strict=True)
            return {index: values[passes.total] for index, passes in self._passes.items()}

        scales = {index: leaf.scale for index, leaf in leaves.items()}
        return jax.vmap(of_example, out_axes=None)(
            own, scales, {index: leaf.bounds for index, leaf in leaves.items()}
        )


def _add_passes(leaf: LeafAnalysis) -> _Passes:
    loop, found = leaf.loop, leaf.decomposition
    assert loop is not None
    assert found is not None
    products = tuple(_in_one_step(product, loop.length) for product in found.products)
    layout = found.layout.of_one_layer(loop.length)
    step = dataclasses.replace(
        leaf, decomposition=dataclasses.replace(found, layout=layout, products=products)
    )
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
        return capped_sum(build(operands), weights, bounds).reshape(layout.shape)

    row_of_numbers = jax.core.ShapedArray((loop.length,), working_dtype(leaf.gradient.aval.dtype))
    weights, bounds = core.Var(row_of_numbers), core.Var(row_of_numbers)
    norms = loop.map_rows(_given_the_batch(norms_of, is_summed=False), stacks)
    total = loop.map_rows(_given_the_batch(sum_of, is_summed=True), stacks, [weights, bounds])
    return _Passes(norms, weights, bounds, total)


def _in_one_step(product: Product, steps: int) -> Product:
    """The product without its scalars, from one row of each operand.

    A scan within the scan leaves several layers.
    """
    layers = (product.layers or steps) // steps

    def read(*rows: jax.Array) -> tuple[Left, jax.Array]:
        factors = product.read(*(row[None] for row in rows))
        return factors if layers > 1 else jax.tree.map(lambda array: array[0], factors)

    return dataclasses.replace(
        product, read=read, scalars=(), layers=layers if layers > 1 else None
    )


def _given_the_batch(
    function: Callable[..., jax.Array], is_summed: bool
) -> Callable[..., jax.Array]:
    """A function of one example that, under `vmap`, calls `function` once on all of them."""

    @jax.custom_batching.custom_vmap
    def of_example(*arrays: jax.Array) -> jax.Array:
        result = function(*(array[None] for array in arrays))
        return result if is_summed else result[0]

    @of_example.def_vmap
    def _(size: int, batched: Sequence[bool], *arrays: jax.Array) -> tuple[jax.Array, bool]:
        pairs = zip(arrays, batched, strict=True)
        return function(
            *(x if own else jnp.broadcast_to(x, (size, *x.shape)) for x, own in pairs)
        ), not is_summed

    return of_example
