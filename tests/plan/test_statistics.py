import numpy as np
import pytest

import jaxdp
from jaxdp.plan.statistics import Noise, noisy_scale


class Recorded:
    """A generator that adds no noise, and keeps the standard deviations that were asked of it."""

    def __init__(self):
        self.stddevs = []

    def normal(self, _, stddev, shape):
        self.stddevs.append(stddev)
        return np.zeros(shape)


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (2000, 30), (-3e6, 1e6), (1e-3, 1e-4)])
def test_a_noisy_scale_is_near_the_true_one_at_any_size_despite_an_outlier(centre, spread):
    random = np.random.default_rng(0)
    values = np.r_[random.normal(centre, spread, 5000), 1e12, np.nan]
    found = noisy_scale(values, Noise(10, random), 5100)
    assert abs(found[0] - centre) < spread
    assert spread / 2 < found[1] < 2 * spread


def test_a_scales_releases_add_up_to_one_gaussian_mechanism():
    noisy_scale(np.arange(1000.0), Noise(3, recorded := Recorded()), 1000)
    assert sum(stddev**-2 for stddev in recorded.stddevs) == pytest.approx(3**-2)


def test_the_shares_of_a_plans_statistics_cannot_be_overspent():
    plan = jaxdp.Plan(
        num_examples=9, batch_size=9, steps=9, noise_multiplier=1, max_norm=1, statistics_share=0.1
    )
    parts = [plan.take_statistics(share).multiplier for share in (0.25, 0.75)]
    assert sum(part**-2 for part in parts) == pytest.approx(
        plan.guarantee_after(9).statistics_noise ** -2
    )
    with pytest.raises(jaxdp.InputError, match="no budget left"):
        plan.whiten(np.ones((9, 2)))
