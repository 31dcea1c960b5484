import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from jaxdp.training.views import shift
from tests.brute_force import assert_matches_brute_force


def test_views_are_averaged_for_each_example_and_stay_factors():
    def loss(kernel, x):
        return jnp.tanh(x @ kernel).sum()

    random = np.random.default_rng(0)
    kernel, rows = (
        random.normal(0, 0.1, shape).astype(np.float32) for shape in ((60, 50), (4, 60))
    )
    averaged = jaxdp.over_views(
        loss, lambda key, x: x * jax.random.choice(key, jnp.array([0.0, 1.0])), 3
    )
    (batch, _), (later, _) = jaxdp.with_keys([(rows, np.ones(4, bool))] * 2, 0)
    assert len(np.unique([batch[1], later[1]])) == 16
    shares = jax.vmap(averaged, (None, 0))(kernel, batch) / jax.vmap(loss, (None, 0))(kernel, rows)
    assert set(np.round(3 * np.float64(shares), 3)) & {1, 2}
    assert_matches_brute_force(averaged, kernel, batch)
    assert [row.route for row in jaxdp.explain(averaged, kernel, batch).rows] == ["factored"]


def test_a_shift_reaches_two_pixels_each_way_in_a_digit():
    dot = jnp.zeros((28, 28)).at[9, 20].set(1)
    moved = jax.vmap(shift, (0, None))(jax.random.split(jax.random.key(0), 300), dot)
    assert {*zip(*np.nonzero(np.asarray(moved))[1:], strict=True)} == {
        (i, j) for i in range(7, 12) for j in range(18, 23)
    }
