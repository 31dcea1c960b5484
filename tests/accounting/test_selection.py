import math

import dp_accounting
import numpy as np
import pytest
from scipy import stats

from jaxdp.accounting.selection import DISTRIBUTIONS, RunCount
from jaxdp.accounting.trade_off import TradeOff

EPSILONS = np.linspace(0, 12, 1201)


def law(runs):
    return (
        stats.geom(runs.gamma) if runs.distribution == "geometric" else stats.logser(1 - runs.gamma)
    )


def best_of(chances, runs):
    """The law of the best outcome, for outcomes in rising order."""
    counts = np.arange(1, 20_000)
    return np.diff(
        np.append(0, chances.cumsum())[:, None].clip(max=1) ** counts @ law(runs).pmf(counts)
    )


def profile(first, second, epsilons):
    scale = np.exp(np.atleast_1d(epsilons))[:, None]
    return np.maximum(
        *((p - scale * q).clip(0).sum(1) for p, q in ((first, second), (second, first)))
    ).clip(max=1)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_number_of_runs_has_its_law_and_mean(distribution):
    runs, random = RunCount(7, distribution), np.random.default_rng(0)
    draws = np.array([runs.draw(random) for _ in range(20_000)])
    assert law(runs).mean() == pytest.approx(7)
    assert (draws.mean(), np.mean(draws == 1)) == pytest.approx((7, law(runs).pmf(1)), rel=0.05)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_bound_covers_the_exact_best_of_random_candidates(distribution):
    random, runs, closest = np.random.default_rng(0), RunCount(10, distribution), 0
    for _ in range(30):
        first = random.dirichlet(np.full(4, 0.5), 2)
        second = first * np.exp(random.choice([-0.3, 0.3], first.shape))
        second /= second.sum(1, keepdims=True)
        curves = [
            TradeOff(EPSILONS, profile(*pair, EPSILONS)) for pair in zip(first, second, strict=True)
        ]
        exact = [best_of(chances.T.ravel() / 2, runs) for chances in (first, second)]
        bound = runs.epsilon(curves, 1e-3)
        assert profile(*exact, bound) <= 1e-3
        closest = max(closest, EPSILONS[profile(*exact, EPSILONS) <= 1e-3][0] / bound)
    assert closest > 0.5


@pytest.mark.parametrize(("distribution", "factor"), [("geometric", 3), ("logarithmic", 2)])
def test_a_pure_mechanism_costs_what_papernot_and_steinke_state(distribution, factor):
    assert RunCount(1000, distribution).epsilon([TradeOff(0.5, 0)], 1e-9) == pytest.approx(
        factor * 0.5, rel=0.01
    )


@pytest.mark.parametrize(("distribution", "shape"), [("geometric", 1), ("logarithmic", 0)])
def test_a_gaussian_costs_a_little_less_than_by_renyi_accounting(distribution, shape):
    event = dp_accounting.dp_event.RepeatAndSelectDpEvent(
        dp_accounting.GaussianDpEvent(3), 10, shape
    )
    renyi = dp_accounting.rdp.RdpAccountant().compose(event).get_epsilon(1e-5)
    assert (
        0.8 * renyi < RunCount(10, distribution).epsilon([TradeOff.gaussian(1 / 3)], 1e-5) < renyi
    )


def test_no_privacy_stays_none():
    assert RunCount(2, "geometric").epsilon([TradeOff(0, 1)], 1e-5) == math.inf
