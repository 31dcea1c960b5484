"""A Rényi filter (Feldman and Zrnic 2021): a budget that steps may spend in amounts chosen as they go."""

import functools
import math
from typing import NamedTuple

from jaxdp.accounting import accountants, budget
from jaxdp.accounting.curves import Course


class Filter(NamedTuple):
    """Guarantee: Poisson-sampled steps whose costs add up to at most `allowance` keep the (ε, δ) it was made for."""

    order: float
    allowance: float

    def cost(self, noise_multiplier: float, sampling_rate: float) -> float:
        return _cost(self.order, noise_multiplier, sampling_rate)


def make_filter(
    epsilon: float, delta: float, sampling_rate: float, steps: int, share: float = 1
) -> tuple[Filter, float]:
    """The filter that suits `steps` like steps best, and the least noise multiplier at which they fit its `share`."""

    def allowance(order: float) -> float:  # Canonne, Kamath and Steinke (2020), Proposition 12
        return epsilon - math.log1p(-1 / order) + math.log(delta * order) / (order - 1)

    @functools.cache
    def best(noise: float) -> tuple[float, float]:
        orders, divergences = accountants.divergences([Course(noise, sampling_rate, steps, "poisson")])
        shares = [
            (spent / allowance(order), order)
            for order, spent in zip(orders, divergences, strict=True)
            if allowance(order) > 0
        ]
        return min(shares, default=(math.inf, 0.0))

    noise = budget.least_noise(lambda noise: best(noise)[0] * (1 + 1e-5) / share, f"epsilon={epsilon}")
    order = float(best(noise)[1])
    return Filter(order, allowance(order)), noise


@functools.lru_cache(maxsize=64)
def _cost(order: float, noise_multiplier: float, sampling_rate: float) -> float:
    # The series for a fractional order may not converge, and a higher order's divergence bounds it.
    step = Course(noise_multiplier, sampling_rate, 1, "poisson")
    return float(accountants.divergences([step], [order, math.ceil(order)])[1].min())
