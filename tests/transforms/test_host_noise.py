import numpy as np
import pytest
from scipy import stats

from jaxdp.plan.statistics import Noise
from jaxdp.transforms import host_noise


class Scripted:
    """A generator whose first uniforms are given."""

    def __init__(self, *uniforms):
        self._left = list(uniforms)

    def random(self, count):
        return np.array([self._left.pop(0) for _ in range(count)])


def test_exponentials_go_on_past_the_least_uniform():
    assert host_noise.exponentials(Scripted(*[0.0] * 100, 0.5), 1) == pytest.approx(
        1601 * np.log(2)
    )


def test_the_laws_hold_where_the_tails_take_over(monkeypatch):
    monkeypatch.setattr(host_noise, "_TAIL", 1.0)
    monkeypatch.setattr(host_noise, "_EXPONENTIAL_BITS", 1)
    random = np.random.default_rng(0)
    assert stats.kstest(host_noise.exponentials(random, 20_000), "expon").pvalue > 1e-3
    normals = host_noise.normals(random, 3, (20_000,)) / 3
    assert stats.kstest(normals, "norm").pvalue > 1e-3
    assert stats.kstest(-normals[normals < -1], stats.truncnorm(1, np.inf).cdf).pvalue > 1e-3


def test_a_release_lies_on_one_grid_whatever_the_input():
    given = np.repeat([0, 1e-9, 1 / 3], 5000)
    noisy = Noise(1.5, np.random.default_rng(0)).add(given, parts=4)
    np.testing.assert_array_equal(noisy * 2**19 % 1, 0)
    assert stats.kstest((noisy - given) / 3, "norm").pvalue > 1e-3
