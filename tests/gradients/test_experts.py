"""Mixtures of experts through `lax.ragged_dot`, against the same model with each row's expert
looked up.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from tests.brute_force import assert_close, flat, gradient_rows, rows_of
from tests.gradients.zoo import normal, score

PARAMS = {"up": normal(2, 3, 4, 5), "down": normal(2, 3, 5, 4), "shared": normal(3, 4, 4)}
# An example may leave an expert out, and its last rows to none.
BATCH = normal(4, 6, 4), jnp.array([[2, 2, 2], [6, 0, 0], [0, 1, 3], [1, 0, 5]])


def looked_up(rows, weights, sizes):
    ends = jnp.cumsum(sizes)
    place = jnp.arange(len(rows))[:, None]
    return jnp.einsum(
        "tg,tm,gmn->tn",
        ((ends - sizes <= place) & (place < ends)).astype(rows.dtype),
        rows,
        weights,
    )


def loss(product, params, example):
    rows, sizes = example

    def layer(x, weights):
        mixed = product(jnp.tanh(product(x, weights[0], sizes)), weights[1], sizes)
        return x + product(mixed, params["shared"], sizes), None

    return score(jax.lax.scan(layer, rows, (params["up"], params["down"]))[0])


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_experts_stay_factored_and_match_brute_force(forced_route, backend, as_on):
    as_on(backend)
    ragged, weights = (
        functools.partial(loss, jax.lax.ragged_dot),
        np.array([1, -2, 0.5, 3], np.float32),
    )
    expected = gradient_rows(functools.partial(loss, looked_up), PARAMS, BATCH)

    @jax.jit
    def everything(batch):
        grads = jaxdp.per_example_grad(ragged)(PARAMS, batch)
        return grads.norms(), grads.gram(), grads.weighted_sum(weights), grads.materialize()

    norms, gram, total, formed = everything(BATCH)
    tolerance = 1e-4 if backend == "cpu" else 2e-3
    assert_close(norms, np.linalg.norm(expected, axis=1), tolerance)
    assert_close(gram, expected @ expected.T, tolerance)
    assert_close(flat(total), weights @ expected, tolerance)
    assert_close(rows_of(formed), expected, tolerance)
    assert "dense" not in {row.route for row in jaxdp.explain(ragged, PARAMS, BATCH).rows}


def test_one_examples_sizes_and_values_change_no_other_examples_gradient():
    ragged = functools.partial(loss, jax.lax.ragged_dot)
    run = jax.jit(lambda batch: jaxdp.per_example_grad(ragged)(PARAMS, batch).materialize())
    rows, sizes = BATCH
    expected = rows_of(run(BATCH))[1:]
    for hostile in [9, 9, 9], [-4, 2, 1], [2**31 - 1, 2**31 - 1, 3]:
        assert_close(
            rows_of(run((rows.at[0, 0].set(np.nan), sizes.at[0].set(jnp.array(hostile)))))[1:],
            expected,
        )
