"""Up to 10⁸ steps, where round-off in the composition could pass δ."""

import math

import numpy as np
import pytest
from scipy import optimize, stats

import jaxdp
from jaxdp.accounting import convolution


def exact_delta(epsilon, noise, rate, steps):
    """For removing an example: δ as an integral of the loss's moments along a line in the complex
    plane.

    It has no grid of losses and no convolution. The trapezoid rule is exact to rounding for both
    integrals.
    """
    x = np.linspace(-12, 12, 481)
    weights = stats.norm.pdf(x) * (x[1] - x[0])
    # The ratio of the densities less 1, whose mean is 0.
    change = rate * np.expm1(x / noise - 0.5 / noise**2)

    def log_integrand(s):
        power = np.multiply.outer(s + 1, np.log1p(change))
        growth = (np.expm1(power) - np.multiply.outer(s + 1, change)) @ weights
        assert np.abs(growth).max() < 1e-3
        return steps * (growth - growth**2 / 2 + growth**3 / 3) - s * epsilon - np.log(s * (s + 1))

    mu = math.sqrt(steps * (change**2 @ weights))
    heights = np.linspace(-12, 12, 481) / mu
    values = np.exp(log_integrand(max(epsilon / mu**2 - 0.5, 1 / mu) + 1j * heights))
    return values.sum().real * (heights[1] - heights[0]) / (2 * math.pi)


@pytest.mark.parametrize(
    ("noise", "rate", "steps", "delta"),
    [
        (4.4, 1e-3, 10**7, 1e-5),
        (14, 1e-3, 10**8, 1e-9),
        (14, 1e-3, 10**8, 1e-12),
        (1e4, 0.5, 10**8, 1e-10),
    ],
)
def test_a_long_run_is_just_above_the_exact_epsilon(noise, rate, steps, delta):
    found = jaxdp.epsilon(noise_multiplier=noise, sampling_rate=rate, steps=steps, delta=delta)
    assert (
        exact_delta(found, noise, rate, steps)
        <= delta
        < exact_delta(0.985 * found, noise, rate, steps)
    )


def test_the_noise_for_ten_million_steps_is_enough_and_no_more():
    noise = jaxdp.calibrate_noise(epsilon=3, sampling_rate=1e-3, steps=10**7, delta=1e-5)
    assert exact_delta(3, noise, 1e-3, 10**7) <= 1e-5 < exact_delta(3, 0.995 * noise, 1e-3, 10**7)


@pytest.mark.parametrize("steps", [1, 1000, 10**6, 10**8])
def test_round_off_never_lowers_delta(steps):
    # Randomised response lies on the grid, so nothing but round-off parts the table from the
    # binomial formula.
    loss = 1 / math.sqrt(steps)
    truthful = 1 / (1 + math.exp(-loss))
    step = convolution.Losses(np.array([1 - truthful, 0, truthful]), -1, 0.0, steps)
    epsilons, deltas = (
        column[:: 1 + steps // 10**6] for column in convolution.total([step], loss, 1e-12)
    )
    most = (steps + np.rint(epsilons / loss)) // 2
    exact = stats.binom.sf(most, steps, truthful) - np.exp(epsilons) * stats.binom.sf(
        most, steps, 1 - truthful
    )
    assert np.all(deltas >= exact)
    np.testing.assert_allclose(deltas[exact > 1e-12], exact[exact > 1e-12], rtol=3e-3, atol=1e-13)


def test_a_curve_repeated_a_hundred_million_times_stays_above_the_gaussian_formula():
    curve = jaxdp.TradeOff.gaussian(1e-4).repeat(10**8)
    for delta in 1e-2, 1e-6, 1e-11:
        exact = optimize.brentq(
            lambda e, delta=delta: (
                stats.norm.sf(e - 0.5) - math.exp(e) * stats.norm.sf(e + 0.5) - delta
            ),
            0,
            20,
        )
        assert exact <= curve.epsilon(delta) < 1.01 * exact
