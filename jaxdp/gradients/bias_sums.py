"""Takes a bias's gradient as a product with ones on a GPU.

To sum one example's rows, XLA lays the array out by columns. The products that read it, and the
loops that stack it, then need it transposed: a tenth of a ViT's step. A product leaves the layout
alone.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core


def as_products(equations: list[core.JaxprEqn]) -> list[core.JaxprEqn]:
    """The same equations, but for sums over the leading axes of an array that a matrix product also
    reads.
    """
    if jax.default_backend() != "gpu":
        return equations
    multiplied = {
        id(atom)
        for each in equations
        if each.primitive is lax.dot_general_p
        for atom in each.invars
    }
    return [
        _as_product(each) if _sums_rows(each) and id(each.invars[0]) in multiplied else each
        for each in equations
    ]


def _sums_rows(equation: core.JaxprEqn) -> bool:
    if equation.primitive is not lax.reduce_sum_p:
        return False
    rank = getattr(equation.invars[0].aval, "ndim", 0)
    return rank > 1 and tuple(equation.params["axes"]) == tuple(range(rank - 1))


def _as_product(equation: core.JaxprEqn) -> core.JaxprEqn:
    (call,) = jax.make_jaxpr(_sum_rows)(equation.invars[0].aval).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


@jax.jit
def _sum_rows(array: jax.Array) -> jax.Array:
    rows = lax.collapse(array, 0, -1)
    precision = "default" if rows.dtype == jnp.bfloat16 else "highest"
    return jnp.matmul(jnp.ones(len(rows), rows.dtype), rows, precision=precision)
