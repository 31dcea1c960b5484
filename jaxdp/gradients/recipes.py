"""The steps from a product to the gradient of a weight that is transformed before use, as by weight
standardisation.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxdp.gradients.program import Atom

# What transforming a weight elementwise, or by its rows' or columns' statistics, leaves in the
# backward pass.
PRIMITIVES = {
    "add",
    "add_any",
    "sub",
    "neg",
    "mul",
    "div",
    "select_n",
    "convert_element_type",
    "dot_general",
}
PRIMITIVES |= {"reduce_sum", "broadcast_in_dim", "reshape", "squeeze", "transpose"}


class _Step(NamedTuple):
    primitive: core.Primitive
    params: tuple[tuple[str, Any], ...]
    # Places among the product, the shared arrays, and the earlier steps' results.
    operands: tuple[int, ...]


class Recipe(NamedTuple):
    """A function of one example's product and some shared arrays.

    Unlike a closure, it equals itself traced again.
    """

    shape: tuple[int, ...]  # of the product
    dtype: Any
    steps: tuple[_Step, ...]

    def __call__(self, product: jax.Array, shared: Sequence[jax.Array]) -> jax.Array:
        values = [product.astype(self.dtype), *shared]
        for primitive, params, operands in self.steps:
            values.append(primitive.bind(*(values[place] for place in operands), **dict(params)))
        return values[-1]


def write_recipe(
    product: Atom, equations: Sequence[core.JaxprEqn]
) -> tuple[Recipe, tuple[Atom, ...]]:
    """The recipe for the last of `equations`, which are in order, and the shared arrays that it
    reads.
    """
    made = [product, *(equation.outvars[0] for equation in equations)]
    operands = {id(atom): atom for equation in equations for atom in equation.invars}
    shared = tuple(
        atom for identity, atom in operands.items() if identity not in set(map(id, made))
    )
    places = {id(atom): place for place, atom in enumerate([product, *shared, *made[1:]])}
    steps = tuple(
        _Step(
            equation.primitive,
            tuple(equation.params.items()),
            tuple(places[id(atom)] for atom in equation.invars),
        )
        for equation in equations
    )
    return Recipe(tuple(product.aval.shape), product.aval.dtype, steps), shared
