"""The privacy of the best of a secret, random number of runs (Papernot and Steinke 2022).

The bound is taken on privacy profiles (Koskela, Redberg and Wang 2024), which is tighter than on
Rényi divergences.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize

from jaxdp.accounting import tails
from jaxdp.accounting.trade_off import TradeOff
from jaxdp.errors import InputError, spelt

DISTRIBUTIONS = ("geometric", "logarithmic")
MOST_RUNS = 1000


@dataclasses.dataclass(frozen=True)
class RunCount:
    """The law of the number of runs: the truncated negative binomial of shape 1 or 0."""

    mean: float
    distribution: str

    def __post_init__(self) -> None:
        if not 1.1 <= self.mean <= MOST_RUNS:
            raise InputError(
                f"{spelt('mean_runs')}={self.mean} is out of range. Use 1.1 to {MOST_RUNS}."
            )
        if self.distribution not in DISTRIBUTIONS:
            raise InputError(
                f"{spelt('distribution')}={self.distribution} is unknown. "
                f"Use {' or '.join(DISTRIBUTIONS)}."
            )

    @functools.cached_property
    def gamma(self) -> float:
        if self.distribution == "geometric":
            return 1 / self.mean
        return float(
            optimize.brentq(
                lambda g: (1 - 1 / g) / math.log(g) - self.mean, 1e-9, 0.99, xtol=1e-300
            )
        )

    def draw(self, random: np.random.Generator) -> int:
        is_geometric = self.distribution == "geometric"
        return int(
            random.geometric(self.gamma) if is_geometric else random.logseries(1 - self.gamma)
        )

    def epsilon(self, curves: Sequence[TradeOff], delta: float) -> float:
        """Of the best run, when each has one of `curves`, chosen evenly."""

        def profile(epsilons: np.ndarray) -> np.ndarray:  # a mixture's is at most the mean
            return np.mean([curve.delta(epsilons) for curve in curves], axis=0)

        of_one = delta * (1 - tails.SHARE) / self.mean
        most = max(curve.epsilon(of_one) for curve in curves)
        if not math.isfinite(most):
            return math.inf
        grid = np.linspace(0, most, 20_001)
        deltas = profile(grid)
        with np.errstate(divide="ignore"):
            choosing = np.logaddexp(grid, np.log(deltas * (1 / self.gamma - 1))).min()
        one_run = grid[deltas <= of_one].min(initial=most)
        ideal = float(one_run + (2 if self.distribution == "geometric" else 1) * choosing)
        return tails.covered(ideal, delta, runs=self.mean)
