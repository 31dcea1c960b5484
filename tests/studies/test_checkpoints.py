import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from tests.disclosure import definition

X = np.random.default_rng(0).normal(size=(11, 12)).astype(np.float32)


def loss(weights, x, gain):
    return gain * jnp.square(weights).sum() * (x @ weights) / 12


def test_members_are_scored_against_each_other_at_every_checkpoint():
    checkpoints = [np.full(12, 0.5, np.float32), X[0]]
    found = jaxdp.score_checkpoints(loss, iter(checkpoints), X, 2.0, batch_size=11)
    expected = np.transpose(
        [definition.exact((w @ w * X + 2 * np.outer(X @ w, w)) / 6) for w in checkpoints]
    )
    np.testing.assert_allclose(found.trajectory, expected, rtol=1e-3)
    np.testing.assert_allclose(
        [found.totals, found.maxima], [expected.sum(1), expected.max(1)], rtol=1e-3
    )


def test_everyone_meets_a_full_batch_of_members_once():
    # Members are copies of one gradient, and outsiders of another or of the same.
    rows, members = np.eye(12, dtype=np.float32)[[0] * 7 + [1, 1, 1, 0]], np.arange(11) < 7
    found = jaxdp.score_checkpoints(jnp.dot, [X[0]], rows, batch_size=3, members=members, ridge=0.5)
    np.testing.assert_allclose(found.totals, [1 / 2.5] * 7 + [1 / 0.5] * 3 + [1 / 2.5], rtol=1e-4)
    assert found.counts.tolist() == [1] * 11


@pytest.mark.parametrize(
    ("checkpoints", "batch_size", "message"),
    [([], 2, "empty"), ({"w": X}, 2, "list"), ([X[0]], 12, "11 members")],
)
def test_misuse_is_an_error(checkpoints, batch_size, message):
    with pytest.raises(jaxdp.InputError, match=message):
        jaxdp.score_checkpoints(jnp.dot, checkpoints, X, batch_size=batch_size)
