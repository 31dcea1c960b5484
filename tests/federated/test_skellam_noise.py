import numpy as np
import pytest
from scipy import stats

from jaxdp.federated import skellam_noise


@pytest.mark.parametrize("variance", [0.5, 30, 5000])
def test_the_noise_has_the_skellam_law(variance):
    drawn = skellam_noise.skellams(np.random.default_rng(0), variance, 100_000)
    values, counts = np.unique(drawn, return_counts=True)
    expected = stats.skellam(variance / 2, variance / 2).cdf(values)
    assert np.abs(np.cumsum(counts) / len(drawn) - expected).max() < 0.006
    assert drawn.var() == pytest.approx(variance, rel=0.03)


def test_it_goes_on_far_past_the_least_uniform(monkeypatch):
    monkeypatch.setattr(skellam_noise, "exponentials", lambda _, count: np.full(count, 400.0))
    size = abs(skellam_noise.skellams(np.random.default_rng(0), 30, 1)[0])
    at_least = np.log(
        2 * np.cumsum(stats.skellam(15, 15).pmf(np.arange(size, size + 100))[::-1])[::-1]
    )
    assert at_least[0] >= -400 > at_least[1]
