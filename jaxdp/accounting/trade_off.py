"""Trade-off curves: f-DP, after Dong, Roth and Su (2022)."""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from jaxdp.accounting import profiles
from jaxdp.accounting.schedule import MOST_STEPS
from jaxdp.errors import InputError, require_count, require_non_negative, spelt

MOST_GROUP = 1000
_POINTS = 20_001
_DEVIATIONS = 37  # a normal tail is then 1e-300, near the end of float64
_LEAST_MU = 1e-6  # below it the formula for δ loses its digits, and this weaker curve stands in


class TradeOff:
    """For each false positive rate, the least false negative rate of any attack that tells two
    neighbours apart.

    A curve is an immutable value: call it for f(α). Guarantee: each operation errs only towards
    less privacy.

    Example:
        >>> run = TradeOff.gaussian(1 / 1.3).subsample(256 / 60_000).repeat(3516)
        >>> round(run.epsilon(1e-5), 2), round(float(run.best_tpr(0.01)), 3)
        (1.07, 0.021)
    """

    def __init__(self, epsilons: ArrayLike, deltas: ArrayLike) -> None:
        """The curve of a mechanism that is (ε, δ)-private, for one pair or for each of many."""
        given, bounds = _within(math.inf, epsilon=epsilons), _within(1, delta=deltas)
        if given.shape != bounds.shape or not given.size:
            raise InputError(
                f"There are {given.size} ε and {bounds.size} δ. Give one δ for each ε."
            )
        self._profile = profiles.convex(
            profiles.from_pairs(given[given < math.inf], bounds[given < math.inf])
        )

    @classmethod
    def gaussian(cls, mu: float) -> "TradeOff":
        """G_μ: as hard as telling N(0, 1) from N(μ, 1)."""
        require_non_negative(mu=mu)
        if mu == 0 or mu > 1e6:
            return cls(0, float(mu > 0))
        mu = max(mu, _LEAST_MU)
        shifts = np.linspace(max(-mu / 2, -_DEVIATIONS), _DEVIATIONS, _POINTS)
        epsilons, upper = mu * (mu / 2 + shifts), special.log_ndtr(-shifts)
        return from_table(
            epsilons, -np.exp(upper) * np.expm1(epsilons + special.log_ndtr(-shifts - mu) - upper)
        )

    def __call__(self, fpr: ArrayLike) -> np.ndarray:
        return 1 - self.best_tpr(fpr)

    def __repr__(self) -> str:
        return (
            "<TradeOff: no attack's balanced accuracy passes "
            f"{math.ceil(1e4 * self.best_accuracy()) / 100}%>"
        )

    def best_tpr(self, fpr: ArrayLike) -> np.ndarray:
        """The highest true positive rate that any attack has at each false positive rate."""
        rates = _within(1, fpr=fpr)
        return _on_lines(*self._tangents(rates), rates)

    def best_accuracy(self) -> float:
        """The highest balanced accuracy of any attack."""
        return float(1 + self._profile.deltas[0]) / 2

    def delta(self, epsilon: ArrayLike) -> np.ndarray:
        return profiles.delta_at(self._profile, _within(math.inf, epsilon=epsilon))

    def epsilon(self, delta: float) -> float:
        """The least ε at `delta`.

        Infinite if there is none, as under a composition's round-off of about 1e-12.
        """
        return profiles.epsilon_at(self._profile, float(_within(1, delta=delta)))

    def subsample(self, rate: float) -> "TradeOff":
        """C_p: the mechanism runs on a secret, uniform sample of a fixed size.

        Neighbours replace an example.
        """
        if _within(1, rate=rate) == 0:
            return TradeOff(0, 0)
        epsilons, deltas = self._profile
        small = np.log1p(rate * np.expm1(np.minimum(epsilons, 700)))
        return from_table(
            np.where(epsilons < 700, small, np.maximum(small, epsilons + math.log(rate))),
            rate * deltas,
        )

    def compose(self, other: "TradeOff") -> "TradeOff":
        """Both mechanisms run on the same data, and the second may depend on the first's output."""
        return from_table(*profiles.compose(self._profile, other._profile))

    def repeat(self, times: int) -> "TradeOff":
        """The mechanism composed with itself."""
        require_count(0, times=times)
        if times > MOST_STEPS:
            raise InputError(
                f"times={times} is past the accountant's limit. Use at most {MOST_STEPS}."
            )
        if times < 2:
            return self if times else TradeOff(0, 0)
        return from_table(*profiles.repeat(self._profile, self._profile, int(times)))

    def group(self, size: int) -> "TradeOff":
        """The curve for data sets that are `size` neighbours apart: 1 − f, applied that many
        times.
        """
        check_group(size)
        if size == 1:
            return self
        # Each tangent lies above 1 − f, so a chain of them is a guarantee, wherever they were
        # taken.
        rates = special.ndtr(np.linspace(-_DEVIATIONS, 0, _POINTS))
        epsilons, deltas = np.zeros((2, _POINTS))
        for _ in range(int(size)):
            log_slopes, heights = self._tangents(rates)
            rates, deltas = (
                _on_lines(log_slopes, heights, values, most=math.inf) for values in (rates, deltas)
            )
            epsilons += log_slopes
        return from_table(np.maximum(epsilons, 0), np.minimum(deltas, 1))

    def _tangents(self, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        corners, log_slopes, heights = self._lines
        chosen = np.searchsorted(corners, rates)
        return log_slopes[chosen], heights[chosen]

    @functools.cached_property
    def _lines(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The corners of 1 − f, and the lines between them: one for each (ε, δ), and its mirror
        image.
        """
        epsilons, deltas = self._profile
        excess = -np.diff(deltas) / -np.expm1(-np.diff(epsilons))
        corners = np.concatenate([(excess * np.exp(-epsilons[1:]))[::-1], 1 - deltas[1:] - excess])
        mirrored = (-np.expm1(-epsilons) + deltas * np.exp(-epsilons))[1:]
        log_slopes = np.append(epsilons[::-1], -epsilons[1:])
        heights = np.append(deltas[::-1], mirrored)
        return np.maximum.accumulate(corners), log_slopes, heights


def from_table(epsilons: np.ndarray, deltas: np.ndarray) -> TradeOff:
    """For pairs that come from one curve, which need no checks and are convex already."""
    curve = TradeOff(0, 1)
    curve._profile = profiles.from_pairs(epsilons, deltas)
    return curve


def check_group(size: int) -> None:
    require_count(1, group_size=size)
    if size > MOST_GROUP:
        raise InputError(
            f"{spelt('group_size')}={size} is past the accountant's limit. "
            f"Use at most {MOST_GROUP:,}."
        )


def _on_lines(
    log_slopes: np.ndarray, heights: np.ndarray, rates: np.ndarray, most: float = 1
) -> np.ndarray:
    with np.errstate(divide="ignore", over="ignore"):
        return np.minimum(heights + np.exp(log_slopes + np.log(rates)), most)


def _within(most: float, **named: ArrayLike) -> np.ndarray:
    ((name, given),) = named.items()
    values = np.asarray(given, float)
    wrong = values[~((values >= 0) & (values <= most))]
    if wrong.size:
        raise InputError(
            f"{spelt(name)}={wrong[0]} is out of range. "
            f"Use a number from 0 {'to 1' if most == 1 else 'up'}."
        )
    return values
