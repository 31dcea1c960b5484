import math

import numpy as np
import pytest
from scipy import optimize, stats

from jaxdp.training.census import NoisyCensus


def opened(units, precision=160, epsilon=3, seed=0, **options):
    census = NoisyCensus(epsilon, options.pop("delta", None), seed, **options)
    census.open(units, precision)
    return census


def gaussian_epsilon(mu, delta):
    """Balle and Wang's exact curve."""
    normal = stats.norm.cdf
    return optimize.brentq(
        lambda e: normal(mu / 2 - e / mu) - math.exp(e) * normal(-mu / 2 - e / mu) - delta, 0, 50
    )


def test_the_count_has_two_sided_geometric_noise():
    errors = (
        np.array([opened(10_000, 0, epsilon=50, seed=seed).count for seed in range(1500)]) - 10_000
    )
    expected = stats.dlaplace(0.5).pmf(np.arange(-3, 4))
    np.testing.assert_allclose([(errors == n).mean() for n in range(-3, 4)], expected, atol=0.03)
    assert opened(10_000, 0, epsilon=50).facts.epsilon == 0.5


@pytest.mark.parametrize("units", [30, 600, 5000, 10**6])
@pytest.mark.parametrize("is_count_public", [False, True])
def test_the_facts_cost_what_the_closed_form_says_and_leave_most_of_the_budget(
    units, is_count_public
):
    census = opened(units, is_count_public=is_count_public)
    facts, mu = census.facts, (1 + is_count_public) / census.stddev(1)
    assert facts.epsilon == pytest.approx(
        facts.count_epsilon + gaussian_epsilon(mu, facts.gaussian_delta), rel=2e-3
    )
    assert 0.03 * 3 < facts.epsilon <= 0.36 * 3 * (1 + 1e-3)
    assert facts.delta <= census.delta / 10 < 1 / units
    assert census.count == units or not is_count_public


@pytest.mark.parametrize("held", [1, 4])
def test_names_that_one_unit_alone_holds_pass_no_more_often_than_was_charged(held):
    census = opened(5, epsilon=3, delta=0.15, is_count_public=True)
    census.facts = census.facts._replace(leak=0.1)
    weights, passed = {f"{n}": held**-0.5 for n in range(held)}, 0
    for _ in range(3000):
        census._left = 1
        passed += bool(census.select(weights, 1, most=held))
    assert 0.07 < passed / 3000 < 0.115


def test_a_tally_has_the_noise_of_its_share_and_none_is_given_past_the_budget():
    census = opened(5000)
    tally = census.tally(np.zeros(20_000), 0.25, norm=3)
    assert tally.counts.std() == pytest.approx(6 * census.facts.noise_multiplier, rel=0.03)
    with pytest.raises(AssertionError, match="more than"):
        census.tally(np.zeros(1), 0.8)


def test_coins_are_fair_and_secret_and_a_public_count_gets_an_exact_share():
    first, second = (opened(10, seed=seed).coins(20_000, 0.2) for seed in (0, 1))
    assert first.mean() == pytest.approx(0.2, abs=0.01)
    assert (first & second).mean() == pytest.approx(0.04, abs=0.005)
    assert opened(10, is_count_public=True).coins(1001, 0.2).sum() == 200
