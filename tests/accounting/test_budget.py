import math
import subprocess
import sys

import numpy as np
import pytest
from scipy import optimize, stats

import jaxdp
from jaxdp.accounting.accountants import bounds
from jaxdp.accounting.budget import account, choose_delta
from jaxdp.accounting.curves import SampledGaussian
from jaxdp.accounting.guarantee import SAMPLINGS, round_up


def epsilon(z, rate, steps, delta=1e-5, sampling="poisson"):
    return jaxdp.epsilon(
        noise_multiplier=z, sampling_rate=rate, steps=steps, delta=delta, sampling=sampling
    )


# From dp-accounting 0.6 at its default settings. Opacus's own accountants agree on the fourth row.
@pytest.mark.parametrize(
    ("rate", "z", "steps", "delta", "pld", "rdp"),
    [
        (0.01, 0.7, 120, 1e-5, 2.4612, 3.2393),
        (0.01, 0.35, 120, 1e-5, 18.6977, 22.6249),
        (1, 0.7, 2, 1e-5, 10.1225, 10.8602),
        (0.04, 1.5, 2250, 1e-5, 6.7688, 7.3293),
        (0.0064, 1.0, 782, 1e-6, 1.1987, 1.6164),
        (0.00033, 4, 10_000, 1.1e-18, None, 0.1458),
    ],
)
def test_poisson_reference_values(rate, z, steps, delta, pld, rdp):
    assert epsilon(z, rate, steps, delta) == pytest.approx(pld or rdp, rel=1e-3)
    assert bounds([SampledGaussian(z, rate, steps, "poisson")], delta)["rdp"] == pytest.approx(
        rdp, rel=1e-3
    )


def test_the_guarantee_names_the_accountant_that_answered():
    assert account(0.7, 0.01, 120, 1e-5, "poisson").accountant == "pld"
    assert account(4, 0.00033, 10_000, 1.1e-18, "poisson").accountant == "rdp"


@pytest.mark.parametrize(("z", "rate"), [(0.5, 0.3), (1.0, 0.01), (5.0, 0.9), (0.2, 1e-3)])
def test_one_step_is_just_above_the_closed_form(z, rate):
    def delta(eps):
        cut = 0.5 + z**2 * math.log((math.expm1(eps) + rate) / rate)
        return rate * stats.norm.sf((cut - 1) / z) - (math.expm1(eps) + rate) * stats.norm.sf(
            cut / z
        )

    exact = optimize.brentq(lambda eps: delta(eps) - 1e-5, 0, 100)
    assert exact - 1e-9 <= epsilon(z, rate, 1) <= exact * 1.001


def test_fixed_size_batches_get_the_tight_bound_for_twice_the_sensitivity():
    gaussian = SampledGaussian(2.6, 256 / 60_000, 3516, "fixed")
    assert bounds([gaussian], 1e-5)["rdp"] == pytest.approx(1.9947, rel=1e-3)
    guarantee = account(*gaussian[:3], 1e-5, "fixed")
    assert (guarantee.epsilon, guarantee.accountant) == (pytest.approx(1.067, rel=1e-3), "fdp")
    assert account(*gaussian[:3], 1e-18, "fixed").accountant == "rdp"


@pytest.mark.parametrize(("epochs", "expected"), [(1, 1.9931), (4, 4.3772), (16, 9.9973)])
@pytest.mark.parametrize(("size", "batch"), [(1000, 10), (49, 1), (1001, 10)])
def test_shuffling_gets_no_amplification_and_pays_for_each_epoch_begun(
    epochs, expected, size, batch
):
    per_epoch = math.ceil(size / batch)
    for steps in (epochs - 1) * per_epoch + 1, epochs * per_epoch:
        assert epsilon(2, batch / size, steps, sampling="shuffle") == pytest.approx(
            expected, rel=1e-4
        )
    assert epsilon(2, batch / size, epochs * per_epoch + 1, sampling="shuffle") > expected * 1.01


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_calibration_meets_the_target_without_waste(sampling):
    z = jaxdp.calibrate_noise(
        epsilon=2.0, sampling_rate=0.02, steps=500, delta=1e-5, sampling=sampling
    )
    assert 1.99 < epsilon(z, 0.02, 500, sampling=sampling) <= 2


def test_extreme_targets_are_met_in_little_memory():
    script = """
import resource, jaxdp
run = dict(sampling_rate=0.01, steps=5000, delta=1e-5)
for target in (0.01, 1000):
    spent = jaxdp.epsilon(noise_multiplier=jaxdp.calibrate_noise(epsilon=target, **run), **run)
    assert 0.99 * target < spent <= target
print([line for line in open("/proc/self/status") if "VmHWM" in line][0].split()[1])
"""
    if sys.platform != "linux":
        pytest.skip("reads the peak memory from /proc")
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 2**20  # KiB


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_epsilon_is_never_negative_or_nan(sampling):
    assert epsilon(1, 0.01, 0, sampling=sampling) == 0
    assert epsilon(0, 0.01, 1, sampling=sampling) == math.inf
    assert 0 <= epsilon(1e300, 0.01, 100, sampling=sampling) < 1e-6
    assert 0 < epsilon(1e9, 0.5, 100, 1e-30, sampling) < 1e-4  # a tiny δ is not reached for free
    assert 1 < epsilon(1, 0.01, 100, 1e-30, sampling) < math.inf
    assert 500 < epsilon(0.2, 0.5, 100, sampling=sampling) < math.inf


def test_epsilon_grows_with_steps_and_rate_and_falls_with_noise():
    random = np.random.default_rng(0)
    for _ in range(3):
        z, rate, steps = (
            random.uniform(0.5, 3),
            10 ** random.uniform(-3, -1),
            int(random.integers(10, 3000)),
        )
        base = epsilon(z, rate, steps)
        assert (
            epsilon(z * 1.1, rate, steps)
            < base
            < min(epsilon(z, rate * 1.1, steps), epsilon(z, rate, steps * 2))
        )


@pytest.mark.parametrize(
    "arguments",
    [
        (-1, 0.1, 1),
        (np.nan, 0.1, 1),
        (1, 0, 1),
        (1, 1.5, 1),
        (1, 0.1, -1),
        (1, 0.1, 2.5),
        (1, 0.1, 10**9),
        (1, 0.1, 1, 0),
        (1, 0.1, 1, 1e-5, "weighted"),
    ],
)
def test_bad_arguments_are_errors(arguments):
    with pytest.raises(jaxdp.InputError, match="Use "):
        epsilon(*arguments)


def test_the_default_delta_stays_under_one_over_n():
    assert [choose_delta(None, size) for size in (99_999, 100_000, 10**6)] == [1e-5, 1e-6, 1e-7]


def test_a_printed_epsilon_is_rounded_up():
    assert [round_up(value) for value in (2.46121, 3.0, 2.99991, 1e-5, 12341.0)] == [
        "2.462",
        "3",
        "3",
        "1e-05",
        "12350",
    ]
