import numpy as np
import pytest
from scipy import special, stats

import jaxdp
from jaxdp import attacks


@pytest.mark.parametrize(("trials", "expected"), [(1000, 5.60), (10_000, 7.90)])
def test_a_perfect_attack_gives_the_reference_bound(trials, expected):
    inside, outside = np.linspace(1, 2, trials), np.linspace(-1, 0, trials)
    assert attacks.epsilon_lower_bound(inside, outside, delta=1e-5, threshold=0.5) == pytest.approx(
        expected, abs=0.005
    )
    assert attacks.epsilon_lower_bound(inside, outside, delta=1e-5) == pytest.approx(
        expected + np.log(0.8), abs=0.01
    )
    assert attacks.epsilon_lower_bound(outside, inside, delta=1e-5) == 0


@pytest.mark.parametrize(("epsilon", "trials"), [(1, 1000), (3, 2000)])
def test_audits_of_randomised_response_are_sound_and_tight(epsilon, trials):
    truthful = special.expit(epsilon)
    answers = np.sort(
        np.random.default_rng(0).random((200, 2, trials))
        < np.array([truthful, 1 - truthful])[:, None]
    )
    bounds = np.array([attacks.epsilon_lower_bound(*sides, delta=0) for sides in answers])
    assert (bounds > epsilon).sum() <= 18
    assert np.median(bounds) >= 0.8 * epsilon


def test_choosing_the_threshold_finds_nothing_in_noise():
    sides = np.random.default_rng(0).normal(size=(200, 2, 300))
    assert sum(attacks.epsilon_lower_bound(*pair, delta=0) > 0 for pair in sides) <= 10


def test_a_leak_in_either_tail_is_found():
    rare, never = np.arange(5000) % 4 == 0, np.zeros(5000)
    assert attacks.epsilon_lower_bound(rare, never, delta=0) > 5
    assert attacks.epsilon_lower_bound(never, np.where(rare, -np.inf, 0), delta=0) > 5


@pytest.mark.parametrize(
    ("guesses", "delta", "expected"), [((100, 100, 75), 0, 0.702), ((1000, 100, 75), 1e-4, 0.673)]
)
def test_the_one_run_bound_matches_steinke_et_als_examples(guesses, delta, expected):
    assert attacks.one_run_lower_bound(guesses, delta=delta) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("guesses", "steinke", "gaussian"),
    [((20_000, 2000, 1800), 2.0727, 3.1582), ((20_000, 500, 495), 3.8330, 5.6000)],
)
def test_both_one_run_tests_match_jax_privacys_values(guesses, steinke, gaussian):
    assert attacks.one_run_lower_bound(guesses, delta=1e-6) == pytest.approx(steinke, abs=1e-3)
    assert attacks.one_run_gaussian_estimate(guesses, delta=1e-6) == pytest.approx(
        gaussian, abs=1e-3
    )


def test_one_run_audits_of_randomised_response_are_sound():
    random, bounds = np.random.default_rng(0), []
    for included in random.random((100, 1000)) < 0.5:
        answers = included ^ (random.random(1000) > special.expit(1))
        bounds.append(
            attacks.one_run_lower_bound(
                attacks.guess_canaries(answers, included, num_in=400, num_out=400), delta=0
            )
        )
    assert sum(bound > 1 for bound in bounds) <= 10
    assert np.median(bounds) > 0.8


def test_tied_scores_reveal_nothing_though_the_included_canaries_come_first():
    guesses = attacks.guess_canaries(np.zeros(2000), np.arange(2000) < 1000, num_in=500)
    assert attacks.one_run_lower_bound(guesses, delta=0) == 0


def test_the_fdp_test_is_tighter_on_a_gaussian_and_overshoots_on_a_laplace_mechanism():
    quantiles, included = (np.arange(10_000) + 0.5) / 10_000, np.arange(20_000) < 10_000

    def bounds(noise):
        guesses = attacks.guess_canaries(
            np.tile(noise.ppf(quantiles), 2) + included, included, num_in=1000, num_out=1000
        )
        return [
            test(guesses, delta=1e-5)
            for test in (attacks.one_run_lower_bound, attacks.one_run_gaussian_estimate)
        ]

    steinke, gaussian = bounds(stats.norm)
    assert 1.5 < steinke < gaussian - 0.5 < gaussian < 4.3772  # the true ε of μ = 1
    steinke, gaussian = bounds(stats.laplace)
    assert steinke < 1 < gaussian


@pytest.mark.parametrize(
    "call",
    [
        lambda: attacks.epsilon_lower_bound([], [0], delta=0),
        lambda: attacks.epsilon_lower_bound([np.nan], [0], delta=0),
        lambda: attacks.epsilon_lower_bound([1], [0], delta=1),
        lambda: attacks.epsilon_lower_bound([1], [0], delta=0, confidence=95),
        lambda: attacks.guess_canaries([1, 2], [True, False], num_in=2, num_out=1),
        lambda: attacks.one_run_lower_bound((10, 5, 6), delta=0),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(jaxdp.InputError):
        call()
