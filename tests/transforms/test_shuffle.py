import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxdp


def over_steps(transform, values, steps):
    def step(state, _):
        return transform.update(values, state)[::-1]

    return jax.device_get(
        jax.jit(lambda state: jax.lax.scan(step, state, length=steps)[1])(transform.init(values))
    )


def test_every_shape_and_block_size_keeps_its_values():
    shapes = [(), (1,), (0, 3), (7,), (3, 4), (2, 3, 5)]
    cases = [
        (shape, block)
        for shape in shapes
        for block in {1, 2, 5, max(1, int(np.prod(shape)) - 1), 100}
    ]
    values = [
        jnp.arange(1, np.prod(shape) + 1).reshape(shape).astype(jnp.bfloat16) for shape, _ in cases
    ]
    outputs = over_steps(jaxdp.block_shuffle([block for _, block in cases], key=0), values, 20)
    for given, found in zip(values, outputs, strict=True):
        assert (found.shape[1:], found.dtype) == (given.shape, given.dtype)
        assert (
            np.sort(found.reshape(20, given.size).astype(int)) == np.asarray(given, int).ravel()
        ).all()


@pytest.mark.parametrize(("size", "block"), [(8, 2), (11, 3), (9, 8)])
def test_all_orders_of_the_blocks_are_equally_likely_and_independent(size, block):
    blocks = [tuple(range(start, min(start + block, size))) for start in range(0, size, block)]
    orders = [sum(order, ()) for order in itertools.permutations(blocks)]
    first, second = over_steps(jaxdp.block_shuffle(block, key=1), [jnp.arange(size)] * 2, 20_000)
    first, second = (
        [orders.index(tuple(row)) for row in rows.tolist()] for rows in (first, second)
    )
    for pairs in (zip(first, second, strict=True), zip(first[::2], first[1::2], strict=True)):
        counts = collections.Counter(pairs)
        assert (
            stats.chisquare([counts[pair] for pair in np.ndindex(len(orders), len(orders))]).pvalue
            > 1e-3
        )


def test_the_padded_form_erases_almost_everything_half_the_time():
    kept = (over_steps(jaxdp.block_shuffle(99, key=0, padded=True), jnp.ones(100), 400) == 1).sum(
        axis=1
    )
    assert set(kept) == {2, 100}
    assert 0.4 < np.mean(kept == 2) < 0.6


def test_each_tensor_of_the_accumulated_gradient_is_clipped():
    blogs = optax.MultiSteps(optax.chain(jaxdp.clip_each_tensor(1.0), jaxdp.block_shuffle(1)), 2)
    params = {"large": jnp.zeros(2), "small": jnp.zeros(2), "zero": jnp.zeros(2)}
    state = blogs.init(params)
    for large, small in ([6.0, 0], [0.2, 0]), ([0, 8.0], [0, 0.4]):
        updates, state = blogs.update(
            params | {"large": jnp.array(large), "small": jnp.array(small)}, state
        )
    np.testing.assert_allclose(
        np.sort(jax.tree.leaves(updates)), [[0.6, 0.8], [0.1, 0.2], [0, 0]], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("sizes", "updates", "message"),
    [
        (0, jnp.ones(4), "block_size=0"),
        (1.5, jnp.ones(4), "block_size=1.5"),
        ({"a": 2}, {"b": jnp.ones(4)}, "not shaped like"),
        (2, jaxdp.as_per_example(jnp.ones((2, 4))), "Put mean_over_examples"),
    ],
)
def test_misuse_is_refused(sizes, updates, message):
    with pytest.raises(jaxdp.InputError, match=message):
        jaxdp.block_shuffle(sizes).update(updates, jaxdp.block_shuffle(1).init(None))
