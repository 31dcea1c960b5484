"""A Rényi filter (Feldman and Zrnic 2021): a budget that steps may spend in amounts chosen as they
go.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

from jaxdp.accounting import accountants, budget, phases, tails
from jaxdp.accounting.curves import SampledGaussian
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.errors import InputError, spelt


class Filter(NamedTuple):
    """Guarantee: Poisson-sampled steps whose costs add up to at most `allowance` keep the (ε, δ) it
    was made for.
    """

    order: float
    allowance: float

    def cost(self, noise_multiplier: float, sampling_rate: float) -> float:
        return _cost(self.order, noise_multiplier, sampling_rate)

    @staticmethod
    def guarantee(
        epsilon: float, delta: float, taken: list[phases.Phase], statistics_noise: float | None
    ) -> Guarantee:
        found = Guarantee(
            epsilon, delta, 0, "poisson", 0, 0, "example", "add_or_remove", "rdp_filter"
        )
        return phases.describe(dataclasses.replace(found, statistics_noise=statistics_noise), taken)


def allowance(epsilon: float, delta: float, order: float) -> float:
    """The Rényi divergence that gives (ε, δ): Canonne, Kamath and Steinke (2020), Proposition
    12.
    """
    ideal = delta - min(tails.coupling(epsilon), tails.SHARE * delta)
    return epsilon - math.log1p(-1 / order) + math.log(ideal * order) / (order - 1)


def make_filter(
    epsilon: float, delta: float, sampling_rate: float, steps: int, share: float = 1
) -> tuple[Filter, float]:
    """The filter that suits `steps` like steps best, and the least noise multiplier at which they
    fit its `share`.
    """
    if tails.covered(epsilon, delta) > epsilon:
        raise InputError(
            f"At {spelt('epsilon')}={epsilon:g}, {spelt('delta')}={delta:g} cannot cover the ends "
            "of noise that adapts. Use a smaller ε."
        )
    room = functools.partial(allowance, epsilon, delta)

    @functools.cache
    def best(noise: float) -> tuple[float, float]:
        orders, divergences = accountants.divergences(
            [SampledGaussian(noise, sampling_rate, steps, "poisson")]
        )
        shares = [
            (spent / room(order), order)
            for order, spent in zip(orders, divergences, strict=True)
            if room(order) > 0
        ]
        return min(shares, default=(math.inf, 0.0))

    noise = budget.least_noise(
        lambda noise: best(noise)[0] * (1 + 1e-5) / share, f"{spelt('epsilon')}={epsilon}"
    )
    order = float(best(noise)[1])
    return Filter(order, room(order)), noise


@functools.lru_cache(maxsize=64)
def _cost(order: float, noise_multiplier: float, sampling_rate: float) -> float:
    # The series for a fractional order may not converge, and a higher order's divergence bounds it.
    step = SampledGaussian(noise_multiplier, sampling_rate, 1, "poisson")
    return float(accountants.divergences([step], [order, math.ceil(order)])[1].min())
