"""The integer noise that each client adds under distributed DP."""

import functools
import math

import numpy as np
from scipy import special

from jaxdp.transforms.host_noise import exponentials


def skellams(random: np.random.Generator, variance: float, count: int) -> np.ndarray:
    """Differences of two Poisson variables, by inversion.

    They end only where the chance of more is under 1e-290.
    """
    sizes = np.searchsorted(_skellam_surprises(variance), exponentials(random, count), side="right")
    return np.where(random.integers(2, size=count, dtype=bool), sizes, -sizes)


@functools.lru_cache(maxsize=2)
def _skellam_surprises(variance: float) -> np.ndarray:
    """−ln P(|X| ≥ k) for k from 1."""
    chances = 2 * special.ive(np.arange(1, 40 * math.sqrt(variance) + 300), variance)
    beyond = np.cumsum(chances[::-1])[::-1]
    return -np.log(beyond[beyond > 0])
