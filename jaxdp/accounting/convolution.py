"""Adds up independent privacy losses by Fourier transforms, and charges the transforms' round-off
to δ.

Raising a transform to the power n multiplies its round-off by n, which at 10⁸ steps would pass δ
itself.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft, signal, special

TAIL = 1e-16  # the mass that a sum may cut off, which is added to δ
_ROUNDOFF = 2.0**-53
_NEGLIGIBLE = 1e-40  # a Fourier coefficient under this counts as all error
# The share of δ that round-off may take before a second, tilted, pass is worth its time.
_SLACK = 1e-6


class Losses(NamedTuple):
    """The chances of one step's privacy losses, on a grid that holds 0, and how many steps have
    them.
    """

    masses: np.ndarray
    lowest: int
    infinite: float
    times: int

    @property
    def places(self) -> np.ndarray:
        return self.lowest + np.arange(len(self.masses))


def total(
    parts: Sequence[Losses], interval: float, least_delta: float
) -> tuple[np.ndarray, np.ndarray]:
    """A table of ε, and of upper bounds on δ that are tight down to about `least_delta`."""
    if any(part.infinite >= 1 for part in parts):
        return np.zeros(1), np.ones(1)
    tails = _Tails(parts)
    high = max(tails.highest(TAIL), 0)
    first = min(max(tails.lowest(TAIL), 0), high)
    deltas, slack = _deltas(
        parts, interval, 0.0, tails.lowest(TAIL), high, np.arange(first, high + 1)
    )
    if slack > _SLACK * least_delta:
        # Round-off is a share of the largest masses. Weighing each by e^(tilt · loss) makes those
        # the tail's.
        tilt = tails.order_for(max(least_delta, 1e-7))
        window = tails.lowest(TAIL), max(high, tails.highest(TAIL, tilt))
        deltas = np.minimum(
            deltas, _deltas(parts, interval, tilt, *window, np.arange(first, high + 1))[0]
        )
    infinite = -math.expm1(sum(part.times * math.log1p(-part.infinite) for part in parts))
    # Rounding changes each step's masses, and the running sums, by a few parts in 2⁵³.
    margin = 1 + 32 * _ROUNDOFF * (len(deltas) + sum(part.times for part in parts))
    return interval * np.arange(first, high + 1), (
        deltas + infinite + TAIL * (high < tails.top)
    ) * margin


class _Tails:
    """Chernoff's bounds on the sum of the parts, in steps of the grid."""

    def __init__(self, parts: Sequence[Losses]) -> None:
        self.bottom = sum(part.times * part.lowest for part in parts)
        self.top = sum(part.times * int(part.places[-1]) for part in parts)
        spread = math.sqrt(1 + sum(part.times * _variance(part) for part in parts))
        # A bell's best order is near 9 / spread. A heavy tail's is set by its longest step.
        least = 1 / max(spread, *(len(part.masses) for part in parts))
        self._orders = least * 1.5 ** np.arange(math.log(30 / spread / least, 1.5))
        self._above, self._below = (
            np.array(
                [sum(part.times * _log_moment(part, order) for part in parts) for order in orders]
            )
            for orders in (self._orders, -self._orders)
        )

    def lowest(self, chance: float) -> int:
        return max(self.bottom, -math.ceil(np.min((self._below - math.log(chance)) / self._orders)))

    def highest(self, chance: float, tilt: float = 0.0) -> int:
        """What the sum passes with at most `chance`, once it is tilted by 0 or by an
        `order_for`.
        """
        steeper, scale = self._orders > tilt, self._above[self._orders == tilt].sum()
        bounds = (self._above[steeper] - scale - math.log(chance)) / (self._orders[steeper] - tilt)
        return min(self.top, math.ceil(bounds.min()))

    def order_for(self, chance: float) -> float:
        """One order short of the best for `chance`, so that the next one still bounds the tilted
        sum well.
        """
        return self._orders[
            max(int(np.argmin((self._above - math.log(chance)) / self._orders)) - 1, 0)
        ]


def _variance(part: Losses) -> float:
    return float(part.masses @ (part.places - part.masses @ part.places) ** 2)


def _log_masses(part: Losses, tilt: float) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(part.masses) + tilt * part.places


def _log_moment(part: Losses, order: float) -> float:
    logs = _log_masses(part, order)
    return logs.max() + math.log(np.exp(logs - logs.max()).sum())


def _deltas(
    parts: Sequence[Losses], interval: float, tilt: float, low: int, high: int, places: np.ndarray
) -> tuple[np.ndarray, float]:
    """Bounds on the δ that the losses at `places` make, at each of them, and the most that
    round-off added.

    Mass outside of `low` to `high` wraps around, which only raises the rest.
    """
    size = fft.next_fast_len(max(high - low + 1, *(len(part.masses) for part in parts)), real=True)
    scales = [_log_moment(part, tilt) for part in parts]
    tilted = [
        p._replace(masses=np.exp(_log_masses(p, tilt) - scale))
        for p, scale in zip(parts, scales, strict=True)
    ]
    masses, error = _convolve(tilted, size)
    exponents = (
        sum(part.times * scale for part, scale in zip(parts, scales, strict=True)) - tilt * places
    )
    # The round-off alone puts δ past 1 long before that.
    weights = np.exp(np.minimum(exponents, 200))

    def above(values: np.ndarray) -> np.ndarray:
        return np.append(0, np.cumsum(values[:0:-1]))

    chances = above(np.maximum(masses[places % size], 0) * weights)
    deltas = signal.lfilter([-math.expm1(-interval)], [1, -math.exp(-interval)], chances)
    slack = error * np.sqrt(above(weights**2))  # by Cauchy and Schwarz
    return (deltas + slack)[::-1], slack[-1]


def _convolve(parts: Sequence[Losses], size: int) -> tuple[np.ndarray, float]:
    """The chances of the sum modulo `size`, and a bound on the Euclidean length of their error."""
    # A transform errs by under 7 roundings a level (Higham 2002, section 24.1). The rest is for the
    # steps around it.
    roundoff = (7 * math.log2(size) + 16) * _ROUNDOFF
    turns = special.expm1(-2j * np.pi / size * np.arange(size // 2 + 1))
    live, logs = np.arange(len(turns)), np.zeros(len(turns), complex)
    ceilings, shares = np.zeros(len(turns)), np.full(len(turns), roundoff)
    for part in parts:
        change, error = _transform_less_one(part, size, live, turns[live], roundoff)
        most = np.abs(1 + change) + error + 2 * _ROUNDOFF
        ceilings += part.times * np.log(most)
        kept = ceilings > math.log(_NEGLIGIBLE)
        live = live[kept]
        ceilings = ceilings[kept]
        shares = (shares + part.times * error / most)[kept]
        step = special.log1p(change[kept])
        logs = logs[kept] + part.times * np.maximum(step.real, -1e3) + 1j * part.times * step.imag
    spectrum = np.zeros(len(turns), complex)
    spectrum[live] = np.exp(logs)
    return fft.irfft(spectrum, size), math.sqrt(
        2 / size * np.square(np.exp(ceilings) * shares).sum()
    ) + _NEGLIGIBLE


def _transform_less_one(
    part: Losses, size: int, live: np.ndarray, turns: np.ndarray, roundoff: float
) -> tuple[np.ndarray, np.ndarray]:
    """Σ mass · (z^place − 1) for each z − 1 in `turns`, and a bound on its error.

    Summed by parts it has z − 1 as a factor, so it keeps its digits at the low frequencies that a
    long run leaves.
    """

    def transform(values: np.ndarray) -> np.ndarray:
        wrapped = np.zeros(size)
        wrapped[part.places[: len(values)]] = values
        return fft.rfft(wrapped)[live]

    zero = -part.lowest
    tails = np.concatenate([-np.cumsum(part.masses[:zero]), np.cumsum(part.masses[:zero:-1])[::-1]])
    error = np.abs(turns) * (
        np.abs(tails) @ (roundoff + _ROUNDOFF * (np.abs(part.places[:-1]) + 1))
    )
    by_parts = error < 2 * roundoff
    change = np.where(by_parts, turns * transform(tails), transform(part.masses) - 1)
    return change, np.minimum(error, 2 * roundoff)
