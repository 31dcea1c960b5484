"""Reference values that the engine plays no part in."""

import functools

import jax
import numpy as np

import jaxdp

# These tests spend their time compiling tiny programs.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def rows_of(tree):
    """Leaves with a leading batch axis, as one float64 matrix."""
    leaves = [np.asarray(leaf).astype(np.float64) for leaf in jax.tree.leaves(tree)]
    return np.concatenate([leaf.reshape(len(leaf), leaf[0].size) for leaf in leaves], axis=1)


def flat(tree):
    return np.concatenate(
        [np.asarray(leaf).astype(np.float64).ravel() for leaf in jax.tree.leaves(tree)]
    )


def gradient_rows(loss, params, batch):
    return rows_of(quick_jit(jax.vmap(jax.grad(loss), (None, 0)))(params, batch))


def clipped_sum(rows, max_norm):
    return (max_norm / np.maximum(np.linalg.norm(rows, axis=1), max_norm)) @ rows


def assert_close(actual, expected, tolerance=1e-4):
    """Close relative to the largest entry, so that entries which cancel to zero can pass."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_matches_brute_force(loss, params, batch, tolerance=1e-4):
    rows = gradient_rows(loss, params, batch)
    weights = np.linspace(-1, 2, len(rows), dtype=np.float32)

    @quick_jit
    def everything(params, batch):
        grads = jaxdp.per_example_grad(loss)(params, batch)
        return (
            grads.norms(),
            grads.norm_bounds(),
            grads.gram(),
            grads.weighted_sum(weights),
            grads.materialize(),
        )

    norms, bounds, gram, total, materialized = everything(params, batch)
    expected = np.linalg.norm(rows, axis=1)
    assert expected.max() > 0
    np.testing.assert_allclose(norms, expected, rtol=tolerance)
    np.testing.assert_allclose(bounds, expected, rtol=10 * tolerance, atol=1e-12)
    assert np.all(bounds >= norms)
    assert_close(gram, rows @ rows.T, tolerance)
    assert_close(flat(total), weights @ rows, tolerance)
    assert_close(rows_of(materialized), rows, tolerance)
    assert jax.tree.map(np.shape, total) == jax.tree.map(np.shape, params)
