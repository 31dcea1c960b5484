"""Inner products between the examples' gradients for one leaf, (b, b)."""

import itertools
import math

import jax
import jax.numpy as jnp

from jaxdp.gradients import routes
from jaxdp.gradients.chunking import map_chunks, working_elements
from jaxdp.gradients.factors import Left, Matrix, OneHot, Term, position_gram
from jaxdp.gradients.leaves import DenseLeaf, FactoredLeaf, Leaf, form_terms
from jaxdp.gradients.norms import offset_products
from jaxdp.gradients.rounding import einsum


@jax.jit
def leaf_gram(leaf: Leaf) -> jax.Array:
    if isinstance(leaf, DenseLeaf):
        return leaf.scale[:, None] * einsum("ip,jp->ij", leaf.values, leaf.values) * leaf.scale[None, :]
    size = len(leaf.scales()[0])
    gram = _terms_gram(leaf, size) if leaf.terms else jnp.zeros((size, size), leaf.dtype)
    for offset in leaf.offsets:
        cross = jnp.outer(offset_products(leaf, offset), offset.scale)
        gram += cross + cross.T
        for other in leaf.offsets:
            gram += jnp.outer(offset.scale, other.scale) * (offset.matrices * other.matrices).sum()
    return gram


def _terms_gram(leaf: FactoredLeaf, size: int) -> jax.Array:
    shape = leaf.layout.shape
    positions = sum(term.right.shape[2] for term in leaf.terms)
    explicit = sum(term.right.shape[2] for term in leaf.terms if isinstance(term.left, Matrix))
    pairing = size * routes.pairing_cost(shape, positions, explicit)
    forming = routes.forming_cost(shape, positions, explicit) + size * math.prod(shape)
    if pairing > forming or len(leaf.terms) > routes.MOST_PAIRED_TERMS:
        return _gram_by_forming(leaf, size)
    gram = jnp.zeros((size, size), leaf.dtype)
    for u, v in itertools.combinations_with_replacement(range(len(leaf.terms)), 2):
        part = _pair_gram(leaf.terms[u], leaf.terms[v])
        gram += part if u == v else part + part.T
    return gram


def _pair_gram(first: Term, second: Term) -> jax.Array:
    size, blocks, positions, _ = second.right.shape
    all_left, all_right = _as_one_example(second.left), _as_one_example(Matrix(second.right))

    def rows(term: Term) -> jax.Array:
        lefts = position_gram(_as_one_example(term.left), all_left, term.right.dtype)
        rights = position_gram(_as_one_example(Matrix(term.right)), all_right, term.right.dtype)
        products = (lefts * rights).reshape(blocks, len(term.scale), -1, size, positions).sum(axis=(0, 2, 4))
        return term.scale[:, None] * products * second.scale[None, :]

    return map_chunks(rows, first, 2 * blocks * first.right.shape[2] * size * positions)


def _as_one_example(factor: Left) -> Left:
    """The factor with all its examples' positions laid end to end."""
    if isinstance(factor, OneHot):
        return OneHot(factor.ids.reshape(1, -1), factor.rows)
    values = factor.explicit()
    return Matrix(values.swapaxes(0, 1).reshape(1, values.shape[1], -1, values.shape[3]))


def _gram_by_forming(leaf: FactoredLeaf, size: int) -> jax.Array:
    """Forms the gradients a band of columns at a time, so that all of them are never held."""
    blocks, rows, columns = leaf.layout.shape
    width = min(columns, max(1, 2 * working_elements() // (size * blocks * rows)))

    def add_band(gram: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
        band = start + jnp.arange(width)
        terms = tuple(Term(t.left, jnp.take(t.right, band, axis=3, fill_value=0), t.scale) for t in leaf.terms)
        formed = map_chunks(form_terms, terms, leaf.patch_elements()).reshape(size, -1)
        return gram + einsum("ip,jp->ij", formed, formed), None

    return jax.lax.scan(add_band, jnp.zeros((size, size), leaf.dtype), jnp.arange(0, columns, width))[0]
