"""Seeded programs that reuse a few weights through random reshapes, products and wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from tests.brute_force import assert_matches_brute_force
from tests.gradients.zoo import normal, score, tokens

WIDTH = 6
VIEWS = [
    lambda w: w,
    lambda w: w.T,
    lambda w: -0.7 * w,
    lambda w: w[None].sum(0) / 3,
    lambda w: w.reshape(2, 3, 6).swapaxes(0, 1).reshape(6, 6),
    lambda w: w.reshape(4, 9).T.reshape(6, 6),
    lambda w: w - w.T,
    lambda w: w[::-1],
    jnp.tanh,
]
USES = [
    lambda w, h, ids: h @ w,
    lambda w, h, ids: (w @ h.T).T,
    lambda w, h, ids: h + w @ h[0],
    lambda w, h, ids: h * w[ids],
    lambda w, h, ids: h + w[ids[0]],
    lambda w, h, ids: h + w[1:7:2],
    lambda w, h, ids: h + w[:, ids].T,
    lambda w, h, ids: jnp.einsum("tgi,gio->to", h.reshape(3, 2, 3), w.reshape(2, 3, 6)),
    lambda w, h, ids: jnp.einsum("tgi,gio->tgo", h.reshape(3, 3, 2), w.reshape(3, 2, 6)).sum(1),
    lambda w, h, ids: jax.lax.conv(h.reshape(1, 2, 9), w.reshape(6, 2, 3), (3,), "VALID")[0].T,
]
WRAPPERS = [lambda f: f, jax.jit, jax.checkpoint]


def random_program(seed):
    random = np.random.default_rng(seed)
    plain_views_first = np.array([6, 3, 2, 2, 1, 1, 1, 0.5, 0.5]) / 17
    layers = [
        (
            random.integers(3),
            random.choice(VIEWS, p=plain_views_first),
            random.choice(USES),
            random.choice(WRAPPERS),
        )
        for _ in range(random.integers(2, 6))
    ]
    decay = random.choice([0, 0.1])

    def loss(params, example):
        h, ids = example
        for index, view, use, wrap in layers:
            h = h + jnp.tanh(
                wrap(lambda w, h, view=view, use=use: use(view(w), h, ids))(params[index], h)
            )
        return score(h) + (decay * jnp.sum(params[0] ** 2) if decay else 0)

    size = int(random.integers(1, 8))
    params = [normal(WIDTH, WIDTH, seed=seed + index) for index in range(3)]
    return loss, params, (normal(size, 3, WIDTH, seed=seed), tokens(WIDTH, size, 3))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_the_chosen_routes_match_brute_force(seed):
    assert_matches_brute_force(*random_program(seed))


@pytest.mark.parametrize("seed", range(20, 40))
@pytest.mark.parametrize("forced_route", ["factored"], indirect=True)
def test_factors_match_brute_force(seed, forced_route):
    assert_matches_brute_force(*random_program(seed))


def test_most_random_weights_have_factors():
    rows = [row for seed in range(20, 40) for row in jaxdp.explain(*random_program(seed)).rows]
    used = [row for row in rows if not row.reason.startswith("unused")]
    assert sum(row.route != "dense" for row in used) > len(used) / 2
