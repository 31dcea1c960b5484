import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdp
from common.learner import Learner
from jaxdp.training.optimizers import cooldown

MEMBERS = np.arange(50) >= 10


def learner(**settings):
    """Each row pushes its own weight up by 1."""
    optimizer = optax.chain(jaxdp.clip_and_sum(99), optax.sgd(1))
    return Learner(
        lambda _: jnp.zeros(50),
        lambda w, row: -w @ row,
        lambda _: optimizer,
        jnp.eye(50),
        **settings,
    )


def test_poisson_sampling_takes_each_member_independently():
    trained = learner(batch_size=10, epochs=100, sampling="poisson").train(
        MEMBERS, np.random.default_rng(0), 400
    )
    taken = np.diff(np.round([np.zeros(50), *trained.checkpoints]), axis=0)
    assert set(np.unique(taken)) == {0, 1}
    assert not taken[:, ~MEMBERS].any()
    assert taken.sum(axis=1).mean() == pytest.approx(10, abs=0.5)
    assert taken.sum(axis=1).var() == pytest.approx(40 * 0.25 * 0.75, rel=0.25)


def test_augmentation_is_fresh_for_every_step_and_example():
    noisy = learner(batch_size=40, epochs=64, augment=lambda key, row: row * jax.random.normal(key))
    views = np.diff(noisy.train(MEMBERS, np.random.default_rng(0), 64).checkpoints, axis=0)[
        :, MEMBERS
    ]
    assert np.var(views.sum(axis=1)) == pytest.approx(40, rel=0.5)
    assert np.var(views.sum(axis=0)) == pytest.approx(63, rel=0.5)


@pytest.mark.parametrize(("steps", "rates"), [(3, [2] * 3), (20, [2] * 17 + [1.5, 1, 0.5])])
def test_the_rate_cools_down_over_the_last_fifth(steps, rates):
    np.testing.assert_allclose(
        jax.jit(lambda steps: cooldown(2, steps)(jnp.arange(len(rates))))(steps), rates
    )
