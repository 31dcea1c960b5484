import itertools
import math

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as library
from scipy import optimize, spatial, special, stats

import jaxdp
from jaxdp import TradeOff

RATES = np.union1d(np.linspace(0, 1, 201), np.geomspace(1e-12, 1, 50))


def gaussian_tpr(mu, rates=RATES):
    return special.ndtr(special.ndtri(rates) + mu)


def assert_just_above(found, exact, tolerance=1e-4):
    assert np.all(found >= exact * (1 - 1e-8) - 1e-15)
    np.testing.assert_allclose(found, exact, rtol=tolerance, atol=1e-9)


def neyman_pearson(null, alternative):
    """The best true positive rate between two finite distributions."""
    order = np.argsort(-np.divide(alternative, null))
    return np.interp(
        RATES, np.append(0, np.cumsum(null[order])), np.append(0, np.cumsum(alternative[order]))
    )


@pytest.mark.parametrize(("mu", "epsilon"), [(0.5, 1.9931), (1, 4.3772), (2, 9.9973)])
def test_a_gaussian_curve_matches_the_closed_forms(mu, epsilon):
    curve = TradeOff.gaussian(mu)
    assert_just_above(curve.best_tpr(RATES), gaussian_tpr(mu))
    assert curve.epsilon(1e-5) == pytest.approx(epsilon, abs=1e-4)
    assert curve.delta(curve.epsilon(1e-5)) == pytest.approx(1e-5)
    assert curve.best_accuracy() == pytest.approx(special.ndtr(mu / 2))


@pytest.mark.parametrize(("epsilon", "delta"), [(0, 0), (1, 0), (0.3, 0.1), (8, 1e-5), (2, 1)])
def test_one_guarantee_gives_its_two_lines(epsilon, delta):
    curve, ratio = TradeOff(epsilon, delta), math.exp(epsilon)
    exact = np.maximum(0, np.maximum(1 - delta - ratio * RATES, (1 - delta - RATES) / ratio))
    np.testing.assert_allclose(curve(RATES), exact, atol=1e-12)
    assert curve.best_accuracy() == pytest.approx((ratio + delta) / (1 + ratio))
    assert curve.epsilon(delta / 2) == (math.inf if delta else pytest.approx(epsilon))


@pytest.mark.parametrize("seed", range(5))
def test_many_guarantees_give_the_highest_of_their_lines(seed):
    epsilons, deltas = np.random.default_rng(seed).random((2, 12)) * [[4], [0.7]]
    exact = np.max([TradeOff(*pair)(RATES) for pair in zip(epsilons, deltas, strict=True)], axis=0)
    np.testing.assert_allclose(TradeOff(epsilons, deltas)(RATES), exact, atol=1e-12)


def test_gaussian_curves_compose_by_squares_and_group_by_sums():
    half = TradeOff.gaussian(0.5)
    assert_just_above(
        TradeOff.gaussian(0.6).compose(TradeOff.gaussian(0.8)).best_tpr(RATES), gaussian_tpr(1)
    )
    assert_just_above(TradeOff.gaussian(0.01).repeat(10_000).best_tpr(RATES), gaussian_tpr(1))
    assert_just_above(half.group(6).best_tpr(RATES), gaussian_tpr(3))
    assert half.group(20).epsilon(1e-5) == pytest.approx(
        TradeOff.gaussian(10).epsilon(1e-5), rel=1e-4
    )


@pytest.mark.parametrize("seed", range(3))
def test_composed_randomised_responses_match_every_outcome_counted(seed):
    epsilons = np.random.default_rng(seed).uniform(0.1, 2, 2)
    chances = special.expit(epsilons[[0, 0, 0, 1]])
    outcomes = np.array(list(itertools.product([0, 1], repeat=4)))
    null, alternative = (
        np.where(outcomes == side, chances, 1 - chances).prod(axis=1) for side in (0, 1)
    )
    curve = TradeOff(epsilons[0], 0).repeat(3).compose(TradeOff(epsilons[1], 0))
    assert_just_above(curve.best_tpr(RATES), neyman_pearson(null, alternative), 1e-3)


def test_a_group_of_a_pure_guarantee_multiplies_epsilon_and_failures_add_up():
    assert TradeOff(0.5, 0).group(3).epsilon(0) == pytest.approx(1.5)
    assert TradeOff(1, 1e-6).group(2).delta(2) == pytest.approx(1e-6 * (1 + math.e))
    assert TradeOff(0, 0.1).repeat(3).delta(5) == pytest.approx(1 - 0.9**3)


@pytest.mark.parametrize(("mu", "rate"), [(1.8, 0.35), (0.5, 0.9), (4, 0.01)])
def test_subsampling_is_the_convex_hull_of_the_mixture_and_its_inverse(mu, rate):
    alphas = special.ndtr(np.linspace(-9, 9, 20_001))
    points = np.stack(
        [alphas, rate * (1 - gaussian_tpr(mu, alphas)) + (1 - rate) * (1 - alphas)], axis=1
    )
    points = np.concatenate([points, points[:, ::-1], [[0, 1], [1, 0]]])
    hull = points[spatial.ConvexHull(points).vertices]
    exact = np.interp(RATES[RATES > 1e-6], *hull[np.argsort(hull[:, 0])].T)
    np.testing.assert_allclose(
        TradeOff.gaussian(mu).subsample(rate)(RATES[RATES > 1e-6]), exact, atol=1e-5
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_fixed_size_run_lies_between_a_real_pair_of_data_sets_and_renyi_dp(seed):
    random = np.random.default_rng(seed)
    z, rate, steps = (
        random.uniform(1, 6),
        10 ** random.uniform(-3, -0.5),
        int(10 ** random.uniform(0, 4)),
    )
    run = {"sampling_rate": rate, "steps": steps, "delta": 1e-5}
    # All other gradients are −C, and the one that is replaced becomes +C: Poisson sampling's pair,
    # at z/2.
    attained = jaxdp.epsilon(noise_multiplier=z / 2, **run)
    found = jaxdp.trade_off(
        noise_multiplier=z, sampling_rate=rate, steps=steps, sampling="fixed"
    ).epsilon(1e-5)
    assert (
        attained * (1 - 1e-3) <= found == jaxdp.epsilon(noise_multiplier=z, sampling="fixed", **run)
    )


@pytest.mark.parametrize(
    ("z", "rate", "steps"), [(0.7, 0.01, 120), (0.35, 0.01, 120), (30, 0.9, 5), (2, 1e-3, 10**4)]
)
def test_a_poisson_runs_curve_agrees_with_its_epsilon(z, rate, steps):
    run = {"noise_multiplier": z, "sampling_rate": rate, "steps": steps}
    assert jaxdp.trade_off(**run).epsilon(1e-5) == pytest.approx(
        jaxdp.epsilon(delta=1e-5, **run), rel=1e-2
    )


def test_a_poisson_group_matches_the_reference_and_dp_accountings_mixture():
    run = {"noise_multiplier": 1.0, "sampling_rate": 0.0064, "steps": 782, "delta": 1e-6}
    assert jaxdp.epsilon(group_size=2, **run) == pytest.approx(2.532, rel=1e-3)
    chances = stats.binom.pmf(range(4), 3, 0.3)
    step = library.from_mixture_gaussian_mechanism(
        4, range(4), chances, value_discretization_interval=5e-3
    )
    curve = jaxdp.trade_off(noise_multiplier=4, sampling_rate=0.3, steps=20, group_size=3)
    epsilons = np.linspace(0, 6, 13)
    np.testing.assert_allclose(
        curve.delta(epsilons), step.self_compose(20).get_delta_for_epsilon(epsilons), rtol=5e-3
    )


@pytest.mark.parametrize("sampling", ["poisson", "fixed", "shuffle"])
def test_a_group_pays_at_least_its_size_and_every_extreme_has_a_curve(sampling):
    run = {"noise_multiplier": 4, "sampling_rate": 0.01, "steps": 300, "sampling": sampling}
    one, five, fifty = (jaxdp.epsilon(delta=1e-5, group_size=size, **run) for size in (1, 5, 50))
    assert 5 * one < five < fifty / 10 < math.inf
    for noise, least, most in (
        (0, 1, 1),
        (1e-5, 0.9, 1),
        (1e5, 0.01, 0.01001),
        (1e300, 0.01, 0.01001),
    ):
        assert (
            least
            <= jaxdp.trade_off(**run | {"noise_multiplier": noise}).best_tpr(0.01) + 1e-12
            <= most + 1e-12
        )


def test_a_risk_takes_less_noise_than_the_one_epsilon_that_promises_it():
    run = {"sampling_rate": 0.01, "steps": 1000}
    noise = jaxdp.calibrate_noise_to_risk(tpr=0.05, fpr=0.01, **run)
    assert 0.0495 < jaxdp.trade_off(noise_multiplier=noise, **run).best_tpr(0.01) <= 0.05
    assert jaxdp.epsilon(noise_multiplier=noise, delta=1e-5, **run) > 1.5 * math.log(5)


def test_the_central_limit_is_near_a_long_run_and_refuses_a_short_one():
    run = {"noise_multiplier": 2, "sampling_rate": 1e-4, "steps": 10**7}
    found = optimize.brentq(
        lambda mu: gaussian_tpr(mu, 0.1) - jaxdp.trade_off(**run).best_tpr(0.1), 0, 5
    )
    assert jaxdp.central_limit_mu(**run) == pytest.approx(found, rel=5e-3)
    for change in (
        {"noise_multiplier": 0.4},
        {"noise_multiplier": 1e-3},
        {"steps": 1},
        {"sampling_rate": 0.5},
    ):
        with pytest.raises(jaxdp.InputError, match="far from the central limit"):
            jaxdp.central_limit_mu(**run | change)


def test_the_closed_form_suffices_where_its_conditions_hold():
    run = {"epsilon": 0.4, "num_examples": 10_000, "epochs": 5, "steps": 125}
    noise = jaxdp.closed_form_noise(**run)
    assert (
        jaxdp.epsilon(
            noise_multiplier=noise, sampling_rate=0.04, steps=125, delta=1e-4, sampling="fixed"
        )
        < 0.4
    )
    for change, cause in (
        ({"epsilon": 0.5}, "under 0.5"),
        ({"steps": 124}, "125 steps"),
        ({"epochs": 4}, "4.24 epochs"),
    ):
        with pytest.raises(jaxdp.InputError, match=cause):
            jaxdp.closed_form_noise(**run | change)


@pytest.mark.parametrize(
    "call",
    [
        lambda: TradeOff(-1, 0),
        lambda: TradeOff(1, np.nan),
        lambda: TradeOff([1, 2], 0.1),
        lambda: TradeOff.gaussian(-1),
        lambda: TradeOff(1, 0)(1.5),
        lambda: TradeOff(1, 0).subsample(2),
        lambda: TradeOff(1, 0).repeat(10**9),
        lambda: TradeOff(1, 0).group(1.5),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(jaxdp.InputError):
        call()
