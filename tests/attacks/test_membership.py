import numpy as np
import pytest
from scipy import special, stats

import jaxdp
from jaxdp import attacks


def shadows_of(gaps, count, seed=0):
    """Statistics that are normal about each example's own level, and `gaps` higher for members."""
    random = np.random.default_rng(seed)
    members = random.permuted(np.tile(np.arange(count)[:, None] % 2 == 0, len(gaps)), axis=0)
    return 3 * random.normal(size=len(gaps)) + gaps * members + random.normal(
        size=members.shape
    ), members


def test_log_odds_keep_their_digits_when_the_loss_rounds_to_zero():
    logits, labels = (
        np.array([[0.3, 1, -2], [90, 0, 0], [90, 0, -200]], np.float32),
        np.array([1, 0, 1]),
    )
    p = special.softmax(logits[0])[1]
    np.testing.assert_allclose(
        attacks.log_odds(logits, labels), [np.log(p / (1 - p)), 90 - np.log(2), -90], rtol=1e-5
    )


def test_lira_is_the_ratio_of_two_fitted_normals():
    shadows, members = shadows_of(np.arange(5), 8)
    target = np.linspace(-2, 2, 5)
    inside, outside = (shadows.T[side.T].reshape(5, 4) for side in (members, ~members))
    for pooled in (False, True):
        spreads = [side.var(1, ddof=1) for side in (inside, outside)]
        fits = [
            stats.norm(x.mean(1), np.sqrt(v.mean() if pooled else v))
            for x, v in zip((inside, outside), spreads, strict=True)
        ]
        expected = fits[0].logpdf(target) - fits[1].logpdf(target)
        np.testing.assert_allclose(attacks.lira(target, shadows, members, pooled=pooled), expected)
        offline = attacks.lira(target, shadows, members, online=False, pooled=pooled)
        np.testing.assert_allclose(stats.norm.cdf(offline), fits[1].cdf(target))


def test_success_reaches_the_best_possible_accuracy_and_no_more():
    gaps = np.repeat([0.0, 1.0, 3.0], 200)
    success = attacks.lira_success(*shadows_of(gaps, 128)).reshape(3, 200).mean(axis=1)
    np.testing.assert_allclose(success, stats.norm.cdf([0, 0.5, 1.5]), atol=0.015)


@pytest.mark.parametrize("online", [True, False])
def test_rmia_counts_the_population_that_an_example_dominates(online):
    shadows, members = shadows_of(np.ones(30), 5 * 2)
    target, population = np.random.default_rng(1).normal(size=30), np.arange(30) > 9
    outside = special.expit(shadows).mean(0, where=~members)
    marginal = special.expit(shadows).mean(0) if online else (1.3 * outside + 0.7) / 2
    ratios = special.expit(target) / marginal
    expected = [np.mean(ratio / ratios[population] >= 2) for ratio in ratios]
    found = attacks.rmia(target, shadows, members, online=online, population=population, gamma=2)
    np.testing.assert_allclose(found, expected)


def test_only_online_attacks_need_shadows_that_trained_on_the_example():
    shadows, nobody = shadows_of(np.zeros(6), 4)[0], np.zeros((4, 6), bool)
    for attack in (attacks.lira, attacks.rmia):
        assert np.isfinite(attack(np.zeros(6), shadows, nobody, online=False)).all()
        with pytest.raises(jaxdp.InputError, match="Example 0 was used by fewer"):
            attack(np.zeros(6), shadows, nobody)
        with pytest.raises(jaxdp.InputError, match=r"Give \(N,\), \(M, N\)"):
            attack(np.zeros(6), shadows.T, nobody.T)
        with pytest.raises(jaxdp.InputError, match="not finite"):
            attack(np.full(6, np.inf), shadows, nobody)


def test_a_constant_statistic_gives_finite_scores():
    assert np.isfinite(
        attacks.lira(np.arange(6), np.ones((4, 6)), shadows_of(np.zeros(6), 4)[1])
    ).all()
