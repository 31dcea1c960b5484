"""δ covers the chance that an example pushes the noise past the generator's range."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, special

import jaxdp
from jaxdp.accounting import tails
from jaxdp.plan.ledger import of_design, of_first_noise, recompute
from jaxdp.transforms.box_muller import block_normals


def beyond(radius, shift):
    """The chance that a pair of normals, shifted along one axis, lies past the radius."""

    def rice(r):
        return r * math.exp(-((r - shift) ** 2) / 2) * special.i0e(r * shift)

    return integrate.quad(rice, radius, max(radius, shift) + 15, epsabs=0)[0]


def reach():
    """The radius of the block with the most zeros that the generator still reads exactly."""
    words = np.zeros((16, 1), np.uint32)
    words[0], words[15] = 2**32 - 2, 0b1111
    return math.hypot(*(float(normal[0]) for normal in block_normals(jnp.asarray(words))[:2]))


def gaussian_delta(epsilon, mu):
    above, below = (special.log_ndtr(-epsilon / mu + sign * mu / 2) for sign in (1, -1))
    return math.exp(above) - math.exp(epsilon + below)


@pytest.mark.parametrize(
    ("rows", "batch_size", "found_at_least"), [(10**6, 1024, 2e-5), (60_000, 256, 1.5e-5)]
)
def test_the_runs_whose_first_noise_broke_their_delta_now_keep_it(rows, batch_size, found_at_least):
    plan = jaxdp.Plan.calibrate(
        num_examples=rows, batch_size=batch_size, epochs=3, epsilon=8, max_norm=1
    )
    turns, shift = plan.steps * plan.sampling_rate, 1 / plan.noise_multiplier
    assert turns * beyond(reach(), shift) < 1e-30 * plan.delta

    first = turns * beyond(math.sqrt(64 * math.log(2)), shift)
    ledger = of_first_noise(
        tails.FirstNoise(False, 2), of_design(plan.spec.design, plan.noise_multiplier, plan.steps)
    )
    assert first > found_at_least
    assert recompute(ledger).guarantee.delta > plan.delta + first


@pytest.mark.parametrize("noise", [1, 0.2, 0.1, 0.08, 0.075])
def test_the_ideal_delta_and_the_chance_of_leaving_the_range_fit_in_the_stated_one(noise):
    found = jaxdp.epsilon(
        noise_multiplier=noise, sampling_rate=1, steps=1, delta=1e-5, sampling="shuffle"
    )
    # Float64.
    assert gaussian_delta(found, 1 / noise) + beyond(reach(), 1 / noise) <= 1e-5 * (1 + 1e-11)
    assert found < 1.01 * optimize.brentq(
        lambda epsilon: gaussian_delta(epsilon, 1 / noise) - 1e-5, 0, 500
    )


@pytest.mark.parametrize("sampling", ["poisson", "fixed", "shuffle"])
def test_no_epsilon_is_stated_where_leaving_the_range_is_likelier_than_delta(sampling):
    assert beyond(reach(), 1 / 0.065) > 1e-5
    assert (
        jaxdp.epsilon(
            noise_multiplier=0.065, sampling_rate=1, steps=1, delta=1e-5, sampling=sampling
        )
        == math.inf
    )
