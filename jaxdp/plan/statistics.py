"""Statistics beside the gradients, each of which spends a part of a plan's `statistics_share`."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxdp.errors import InputError
from jaxdp.transforms import host_noise

_EDGES = 4.0 ** np.arange(-12, 23)
# Each round narrows the search by a factor that grows with the count. Many values can afford more.
FEW_ROUNDS, _MANY_ROUNDS, _COUNT_FOR_MANY = 2, 4, 150


class Noise(NamedTuple):
    """The right to one Gaussian mechanism."""

    multiplier: float
    random: np.random.Generator

    def add(self, values: Any, parts: float) -> np.ndarray:
        """One of `parts` releases, each of sensitivity 1."""
        return self.harden(values + self.draw(np.shape(values), parts), parts)

    def draw(self, shape: tuple[int, ...], parts: float) -> np.ndarray:
        """The noise of `add`, ahead of its values. Their sum must go through `harden`."""
        return host_noise.normals(self.random, self.multiplier * math.sqrt(parts), shape)

    def harden(self, noisy: Any, parts: float) -> np.ndarray:
        return host_noise.on_grid(noisy, self.multiplier * math.sqrt(parts))


def noisy_scale(
    values: np.ndarray, noise: Noise, count: int, rounds: int | None = None
) -> tuple[float, float]:
    """A centre and a spread, for values of any size.

    `count` is public, and near their number. NaN is a blank.

    Guarantee: all of it is one Gaussian mechanism. A value adds 1 to one bin of each histogram, and
    at most 1 to each sum. Each round finds how far the values lie from the centre, and then moves
    it.
    """
    if rounds is None:
        rounds = _MANY_ROUNDS if count > _COUNT_FOR_MANY * noise.multiplier else FEW_ROUNDS
    parts, centre = 2 * rounds + 1, 0.0
    values = values[~np.isnan(values)].astype(np.float64)
    stddev = noise.multiplier * math.sqrt(parts)

    def mean(scaled: np.ndarray) -> float:
        return float(noise.add(scaled.clip(-1, 1).sum(), parts) / count)

    if count < 10 * stddev:
        raise InputError(
            f"{count:,} rows are too few to estimate the label's scale at this ε. "
            'Give its public bounds: in a schema, as {"price": [0, 500]}, '
            "or to an estimator, as bounds=(0, 500)."
        )
    for _ in range(rounds):
        bins = np.searchsorted(_EDGES[:-1], np.abs(values - centre))
        counts = noise.add(np.bincount(bins, minlength=len(_EDGES)), parts)
        radius = (
            _EDGES[np.flatnonzero(counts >= min(max(4.5 * stddev, 0.02 * count), counts.max()))[-1]]
            * 2
        )
        centre += radius * mean((values - centre) / radius)
    spread = radius * max(1.25 * mean(np.abs(values - centre) / radius), 1 / 32)
    return float(np.float32(centre)), float(np.float32(spread))
