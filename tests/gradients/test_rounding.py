"""The clipping bound in floating point, measured on the output in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdp
from jaxdp.gradients import rounding
from jaxdp.transforms.clipping import as_clipping, clipped_sum
from tests.brute_force import flat


def bilinear(w, example):
    """A loss whose gradient is exactly leftᵀ · right."""
    left, right = example
    return jnp.sum((left @ w) * right)


def contributions(loss, params, clipping="flat", two_passes=False):
    """A function that gives each example's true contribution to a clipped sum, and its norms."""

    @jax.jit
    def measure(batch, max_norm):
        grads = jaxdp.per_example_grad(loss, two_passes=two_passes)(params, batch)
        alone = jax.vmap(lambda row: clipped_sum(grads.scale(row), max_norm, as_clipping(clipping)))
        return alone(jnp.eye(len(grads.norms()))), grads.norms(), grads.norm_bounds()

    def run(batch, max_norm):
        outputs, norms, bounds = measure(batch, max_norm)
        sizes = [
            np.linalg.norm(flat(jax.tree.map(lambda x, i=i: x[i], outputs)))
            for i in range(len(norms))
        ]
        return np.array(sizes), np.asarray(norms, np.float64), np.asarray(bounds, np.float64)

    return run


def true_norms(left, right):
    product = np.einsum("btm,btn->bmn", *(np.asarray(x).astype(np.float64) for x in (left, right)))
    return np.linalg.norm(product, axis=(1, 2))


@pytest.mark.parametrize("positions", [1, 3])
def test_extreme_magnitudes_have_the_right_norm_and_are_clipped_to_it(forced_route, positions):
    scales = np.array(
        [(1e-19, 1e19), (1e30, 1e-30), (1e-25, 1), (1e15, 1e15), (1e37, 1e-37), (1, 1), (1, 0)]
    )
    left, right = (
        np.ones((len(scales), positions, 32), np.float32) * s[:, None, None].astype("f")
        for s in scales.T
    )
    sizes, norms, bounds = contributions(bilinear, jnp.zeros((32, 32)))((left, right), 0.5)
    truth = true_norms(left, right)
    np.testing.assert_allclose(norms, truth, rtol=1e-5)
    assert np.all(bounds >= truth)
    assert np.all(sizes <= 0.5)
    np.testing.assert_allclose(sizes, np.minimum(truth, 0.5), rtol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("width", [16, 1000, 5000])
def test_cancelling_factors_never_pass_the_bound(forced_route, dtype, width):
    # Constant vectors make a matrix product's roundings all lean the same way.
    random = np.random.default_rng(width)
    first = np.concatenate(
        [
            np.ones((20, 1, width)) * random.uniform(1, 2, (20, 1, 1)),
            random.normal(size=(20, 1, width)),
        ]
    )
    second = first * (1 + 10.0 ** random.uniform(-7, -1, (40, 1, 1)))
    right = random.normal(size=(40, 1, 4)) * 30
    batch = (
        jnp.asarray(np.concatenate([first, second], 1), dtype),
        jnp.asarray(np.concatenate([right, -right], 1), dtype),
    )
    sizes, _, bounds = contributions(bilinear, jnp.zeros((width, 4), dtype))(batch, 1e-3)
    assert np.all(sizes <= 1e-3)
    assert sizes.max() > 0.5e-3
    if forced_route != "formed":  # there the rounded product is the gradient
        assert np.all(bounds >= true_norms(*batch))


def wild_values(random, *shape):
    """A magnitude for each example, and a spread within it that is sometimes enormous."""
    centre = random.uniform(-130, 130, (shape[0],) + (1,) * (len(shape) - 1))
    exponents = centre + random.choice([0, 3, 80], centre.shape) * random.normal(size=shape)
    with np.errstate(over="ignore"):
        return (random.normal(size=shape) * 2.0**exponents).astype(np.float32)


def test_any_bit_pattern_keeps_the_bound_through_a_scan(forced_route):
    def loss(params, example):
        def layer(total, given):
            stacked, factors = given
            return total + bilinear(stacked, factors) + bilinear(params["shared"], factors), None

        return jax.lax.scan(layer, 0.0, (params["stack"], example))[0]

    params, random = (
        {"stack": jnp.ones((3, 4, 3)), "shared": jnp.ones((4, 3))},
        np.random.default_rng(0),
    )
    run = contributions(loss, params)
    for max_norm in [1e-12, 1.0, 1e20] * 10:
        batch = wild_values(random, 64, 3, 2, 4), wild_values(random, 64, 3, 2, 3)
        sizes, _, _ = run(batch, max_norm)
        assert np.all(sizes <= max_norm)
        assert sizes.max() > 0.99 * max_norm
    assert "dense" not in {row.route for row in jaxdp.explain(loss, params, batch).rows}


@pytest.mark.parametrize("clipping", ["flat", "automatic,per_layer"])
def test_any_bit_pattern_keeps_the_bound(forced_route, clipping):
    def loss(params, example):
        left, right, ids, gain = example
        tied = (
            bilinear(params["w"] * gain, (left, right))
            + jnp.sum(params["w"][ids] * right)
            + jnp.sum(params["w"] ** 2)
        )
        return tied + bilinear(params["v"], (left, right)) + jnp.sum(params["b"] * right[0])

    random = np.random.default_rng(0)
    wild = functools.partial(wild_values, random)
    run = contributions(
        loss, {"w": jnp.ones((4, 3)), "v": jnp.ones((4, 3)), "b": jnp.ones(3)}, clipping
    )
    for max_norm in [1e-12, 1.0, 1e20] * 10:
        sizes, _, _ = run(
            (wild(64, 2, 4), wild(64, 2, 3), random.integers(4, size=(64, 2)), wild(64)), max_norm
        )
        assert np.all(sizes <= max_norm)
        assert sizes.max() > 0.99 * max_norm


def test_a_cancelling_example_does_not_swallow_the_others(forced_route):
    def loss(table, example):
        added, subtracted, values = example
        return jnp.sum((table[added] - table[subtracted])[:, 0] * values)

    @jax.jit
    def total(batch, mask):
        grads = jaxdp.per_example_grad(loss)(jnp.zeros((4, 2)), batch, mask=mask)
        return jaxdp.clip_and_sum(1.0).update(grads, optax.EmptyState())[0]

    added = jnp.zeros((128, 256), int)
    for small in 10.0 ** np.arange(-7, -2.5, 0.5):
        batch = (
            added,
            (added + 1).at[0].set(0),
            jnp.full(added.shape, small).at[0].set(0).at[0, 0].set(1e6),
        )
        assert (
            np.linalg.norm(total(batch, np.arange(128) >= 0) - total(batch, np.arange(128) > 0))
            <= 1
        )


def test_an_infinite_pixel_that_a_stride_skips_does_not_spread(forced_route):
    def loss(w, x):
        return jnp.sin(jax.lax.conv(x[None], w, (3,), "VALID")).sum()

    sizes, _, _ = contributions(loss, jnp.ones((2, 1, 2)))(
        jnp.ones((2, 1, 8)).at[0, 0, 2].set(np.inf), 1.0
    )
    assert np.all(sizes <= 1)
    assert sizes[1] > 0.99


@pytest.mark.parametrize(
    ("dtype", "magnitude"),
    [(jnp.float16, 1e-7), (jnp.float16, 6e4), (jnp.bfloat16, 1e-30), (jnp.bfloat16, 1e30)],
)
def test_half_precision_gradients_are_clipped_to_the_bound(dtype, magnitude):
    grads = {
        "w": jnp.asarray(np.random.default_rng(0).uniform(-1, 1, (1, 5000)) * magnitude, dtype)
    }
    max_norm = max(magnitude / 10, 1e-12)
    total, _ = jaxdp.clip_and_sum(max_norm).update(grads, optax.EmptyState())
    assert total["w"].dtype == jnp.float32
    assert (
        0.999 * min(max_norm, np.linalg.norm(flat(grads)))
        <= np.linalg.norm(flat(total))
        <= max_norm
    )


@pytest.mark.parametrize("terms", [30, 1000, 30_000, 2_000_000])
def test_this_back_end_reduces_as_a_tree(terms):
    values = np.random.default_rng(0).uniform(1, 2, (8, 1)).astype(np.float32)
    total = jax.jit(lambda x: jnp.square(x).sum(axis=1))(np.repeat(values, terms, axis=1))
    exact = terms * values[:, 0].astype(np.float64) ** 2
    np.testing.assert_allclose(total, exact, rtol=rounding.reduction_error(terms, jnp.float32))
