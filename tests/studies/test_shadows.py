import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdp
from jaxdp import attacks
from jaxdp.data.sources import load

TRAIN = load("digits").train
X = TRAIN.inputs[:1000].reshape(1000, 64)
# Some to memorise.
Y = np.where(np.arange(1000) % 10 == 0, (TRAIN.labels[:1000] + 1) % 10, TRAIN.labels[:1000])


def init(key):
    first, second = jax.random.split(key)
    return jax.random.normal(first, (64, 96)) / 6, jax.random.normal(second, (96, 10)) / 10


def statistic(params, example):
    return attacks.log_odds(jax.nn.relu(example[0] @ params[0]) @ params[1], example[1])


def loss(params, example):
    return jax.nn.softplus(-statistic(params, example))


@functools.cache
def overfit_models():
    optimizer = optax.chain(jaxdp.mean_over_examples(), optax.adam(0.02))
    settings = {"num_shadows": 20, "batch_size": 100, "epochs": 100, "seed": 0}
    return jaxdp.train_shadows(loss, optimizer, init, (X, Y), statistic, **settings)


def all_attacks(target, shadows):
    return {
        "loss": attacks.loss_threshold(np.logaddexp(0, -target)),
        **{
            f"{attack.__name__}, {online}": attack(target, *shadows, online=online)
            for attack in (attacks.lira, attacks.rmia)
            for online in (True, False)
        },
    }


def test_lira_beats_the_loss_threshold_on_an_overfit_model():
    statistics, members = overfit_models()
    assert (members.sum(axis=0) == 10).all()
    assert (members.sum(axis=1) == 500).all()
    scores, inside = all_attacks(statistics[0], (statistics[2:], members[2:])), members[0]
    found = {name: attacks.roc(values[inside], values[~inside]) for name, values in scores.items()}
    assert found["lira, True"].tpr_at(0.01).low > found["loss"].tpr_at(0.01).high
    assert min(roc.auc.low for roc in found.values()) > 0.5


def test_every_attack_is_near_chance_on_a_model_that_saw_neither_side():
    statistics, members = overfit_models()
    # The sides are another model's members and non-members, among the rows that the target never
    # saw.
    unseen, inside = ~members[0], members[2]
    for name, scores in all_attacks(statistics[0], (statistics[4:], members[4:])).items():
        found = attacks.roc(scores[unseen & inside], scores[unseen & ~inside], confidence=0.99)
        assert found.auc.low < 0.5 < found.auc.high, name
        assert found.tpr_at(0.01).low <= 0.01, name


def total_of_rows(optimizer, **settings):
    """Each row pushes its own weight up, so the statistic counts how often it was used."""
    arguments = (
        lambda w, row: -w @ row,
        optimizer,
        lambda _: jnp.zeros(9),
        np.eye(9, dtype=np.float32),
        jnp.dot,
    )
    return jaxdp.train_shadows(
        *arguments, **{"num_shadows": 4, "batch_size": 2, "epochs": 23, "seed": 0} | settings
    )


def test_a_shadow_sees_its_members_once_an_epoch_and_nothing_else():
    statistics, members = total_of_rows(
        optax.chain(jaxdp.clip_and_sum(9), optax.sgd(1)), known=np.arange(9) < 2
    )
    assert members.shape == (4, 7)
    np.testing.assert_allclose(statistics, 23 * members)


def test_private_shadows_get_their_own_noise_and_follow_the_seed():
    def noise(key):
        statistics, members = total_of_rows(
            optax.chain(jaxdp.dp_aggregate(9, 1, 1, key), optax.sgd(1))
        )
        return statistics - 23 * members

    first = noise(key=0)
    assert np.abs(first[0] - first[2]).mean() > 9
    np.testing.assert_array_equal(first, noise(key=None))


@pytest.mark.parametrize(
    "settings", [{"num_shadows": 3}, {"batch_size": 0}, {"known": [1, 2]}, {"seed": -1}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(jaxdp.InputError, match=next(iter(settings))):
        total_of_rows(jaxdp.mean_over_examples(), **settings)
