"""How far one row moves a sum of very many, where float32's spacing is a good part of the clip
norm.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdp
from jaxdp.gradients import sums
from tests.brute_force import assert_matches_brute_force, flat
from tests.gradients.zoo import ZOO

MAX_NORM = 0.7
PARAMS = {"kernel": jnp.zeros((4, 3)), "bias": jnp.zeros(3), "table": jnp.zeros((2, 3))}
TRANSFORMS = {
    "clip_and_sum": lambda: jaxdp.clip_and_sum(MAX_NORM),
    "dp_aggregate": lambda: jaxdp.dp_aggregate(MAX_NORM, 0, 1, clipping="automatic,per_layer"),
}


def loss(params, example):
    features, token, sign = example
    return sign * jnp.sum(features @ params["kernel"] + params["bias"] + params["table"][token])


@functools.cache
def summer(name):
    transform = TRANSFORMS[name]()
    state = transform.init(PARAMS)
    return jax.jit(
        lambda batch, mask: transform.update(
            jaxdp.per_example_grad(loss)(PARAMS, batch, mask=mask), state
        )[0]
    )


def rows(kind, size):
    random = np.random.default_rng(0)
    signs = {
        "unrelated": random.choice([-1, 1], size),
        "cancelling": np.where(np.arange(size) < size // 2, 1, -1),
    }
    features = 1.3 + 0.3 * random.normal(size=(size, 4)) * (kind != "equal")
    return (
        np.float32(features),
        np.zeros(size, np.int32),
        np.float32(signs.get(kind, np.ones(size))),
    )


@pytest.mark.parametrize(
    "name", ["clip_and_sum", pytest.param("dp_aggregate", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", ["equal", "alike", "unrelated", "cancelling"])
def test_one_row_of_a_million_moves_the_sum_by_at_most_the_clip_norm(name, kind):
    size, total = 2**20, summer(name)
    batch, places = rows(kind, size), np.arange(size)
    whole = flat(total(batch, places >= 0))
    for row in 5, 700_001:
        masked = total(batch, places != row)
        removed = total(
            tuple(np.append(np.delete(x, row, 0), x[:1], 0) for x in batch), places < size - 1
        )
        for neighbour in masked, removed:
            assert 0.4 * MAX_NORM < np.linalg.norm(whole - flat(neighbour)) <= MAX_NORM


def test_the_row_that_makes_a_batch_large_changes_no_other_rows_weight():
    size, total = sums._MOST_NARROW_ROWS + 1, summer("clip_and_sum")
    batch = rows("alike", size)
    batch[2][-1] = -1
    fewer = total(tuple(x[:-1] for x in batch), np.ones(size - 1, bool))
    assert (
        0.98 * MAX_NORM
        < np.linalg.norm(flat(total(batch, np.ones(size, bool))) - flat(fewer))
        <= MAX_NORM
    )


@pytest.mark.parametrize("size", [2**8, 2**12, 2**20])
def test_a_sum_of_length_n_clip_norms_is_shortened_by_n_over_two_to_the_22(size):
    total, _ = jaxdp.clip_and_sum(1.0).update(
        jnp.tile(jnp.array([0.0, 0.5]), (size, 1)), optax.EmptyState()
    )
    np.testing.assert_allclose(total, [0, size / 2 / (1 + size / 2**23)], rtol=2e-7)


@pytest.mark.parametrize(
    "name", ["cnn", pytest.param("tied_gpt_with_padding", marks=pytest.mark.slow)]
)
def test_wide_sums_match_brute_force(name, forced_route, monkeypatch):
    monkeypatch.setattr(sums, "_MOST_NARROW_ROWS", 0)
    assert_matches_brute_force(*ZOO[name]()[:3])
