"""Distributed DP with Skellam noise (Agarwal, Kairouz and Liu 2021): the grid of integers, and its
guarantee.

A sum of Skellam variables is one, so the honest survivors' shares add up to exactly the noise
accounted for.
"""

import math
from typing import NamedTuple

import numpy as np
from dp_accounting import rdp
from scipy import optimize

from jaxdp.accounting import tails
from jaxdp.accounting.dealing import of_one_example
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.errors import InputError, spelt

_ORDERS = np.unique(np.geomspace(2, 10**5, 400).astype(int))  # the bound is for whole orders
_DEVIATIONS = 4  # of room for the sum. A wrap costs accuracy, and no privacy.
_MOST_SHARE = 2e6  # of variance. The table that a share is drawn from grows with its root.


class TooFewBitsError(InputError):
    """The sum would wrap even on the coarsest grid."""


class Grid(NamedTuple):
    """In units of the integers' spacing."""

    length: int
    clip_norm: float
    noise_multiplier: float
    honest: int  # the fewest clients whose noise is sure to be in the sum, and secret
    # Whether neighbours differ in an example of a made-up client, whose update is then replaced.
    is_dealt: bool = False

    @property
    def sensitivity(self) -> float:
        """Rounding is repeated until the norm is within this, which takes under three tries on
        average.
        """
        root = math.sqrt(self.length)
        return min(
            self.clip_norm + root,
            math.sqrt(self.clip_norm**2 + self.length / 4 + self.clip_norm + root / 2),
        )

    @property
    def variance(self) -> float:
        return (self.noise_multiplier * self.sensitivity) ** 2

    def divergences(self, orders: np.ndarray) -> np.ndarray:
        """Rényi divergences of one sum, between a client's update and zeros, or another: their
        Corollary 3.6.
        """
        square, variance = ((2 if self.is_dealt else 1) * self.sensitivity) ** 2, self.variance
        absolute = min(math.sqrt(self.length * square), square)
        discrete = np.minimum(
            ((2 * orders - 1) * square + 6 * absolute) / (4 * variance**2),
            1.5 * absolute / variance,
        )
        return orders * square / (2 * variance) + discrete

    def epsilon(self, times: int, delta: float) -> float:
        return float(rdp.compute_epsilon(_ORDERS, times * self.divergences(_ORDERS), delta)[0])

    def guarantee(
        self, turns: int, delta: float, sampling_rate: float, rounds: int, failure: float = 0
    ) -> Guarantee:
        """δ covers the masks' chance of `failure` at each turn, and the ends of the noise."""
        ideal = delta * (1 - tails.SHARE) - turns * failure
        spent = (
            math.inf
            if ideal <= 0
            else tails.covered(self.epsilon(turns, ideal), delta)
            if turns
            else 0.0
        )
        found = Guarantee(
            spent,
            delta,
            self.noise_multiplier,
            "shuffle",
            sampling_rate,
            rounds,
            "user",
            "zero_out",
            "rdp",
        )
        return of_one_example(found, in_turns=True) if self.is_dealt else found


def finest_grid(length: int, bits: int, noise_multiplier: float, size: int, honest: int) -> Grid:
    """The finest on which the sum of `size` rotated and noised updates fits the bits, even if they
    all agree.
    """

    def overflow(clip_norm: float) -> float:
        share = Grid(length, clip_norm, noise_multiplier, honest).variance / honest
        spread = math.sqrt((size * clip_norm) ** 2 / length + size / 4 + size * share)
        return max(_DEVIATIONS * spread / 2 ** (bits - 1), share / _MOST_SHARE) - 1

    coarsest, enough = math.sqrt(length) / 10, 100 * math.sqrt(length)
    if overflow(coarsest) > 0:
        noised = f", with a noise multiplier of {noise_multiplier:.3g}" if noise_multiplier else ""
        raise TooFewBitsError(
            f"{spelt('bits')}={bits} cannot hold the sum of {size:,} updates of {length:,} "
            f"numbers{noised}. "
            "Use more bits, or a smaller cohort."
        )
    clip_norm = enough if overflow(enough) <= 0 else optimize.brentq(overflow, coarsest, enough)
    return Grid(length, clip_norm, noise_multiplier, honest)
