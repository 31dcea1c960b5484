"""Upper bounds on ε for each sampler, by name. All are valid, so the least may be stated."""

import contextlib
import fractions
import logging
import math
from collections.abc import Iterator

import dp_accounting
import numpy as np
from dp_accounting import pld, rdp

_RELATION = dp_accounting.NeighboringRelation
# Below this, the round-off of the PLD's Fourier transforms rivals δ.
_LEAST_PLD_DELTA = 1e-12
# The PLD's grid has about this many points across the whole run's loss, and across one step's.
_POINTS_PER_RUN, _POINTS_PER_STEP = 2e5, 2e4


def poisson(noise_multiplier: float, sampling_rate: float, steps: int, delta: float) -> dict[str, float]:
    event = dp_accounting.PoissonSampledDpEvent(sampling_rate, dp_accounting.GaussianDpEvent(noise_multiplier))
    bounds = {
        "gdp": _gaussian(math.sqrt(steps) / noise_multiplier, delta),
        "rdp": _renyi(event, steps, delta, _RELATION.ADD_OR_REMOVE_ONE),
    }
    scale = min(bounds.values())
    if sampling_rate < 1 and delta >= _LEAST_PLD_DELTA and 0 < scale < 1e5:
        # A fixed grid is too coarse for a small ε, and takes gigabytes for a large one.
        step_span = np.logaddexp(0, math.log(sampling_rate) + 0.5 / noise_multiplier**2 + 10 / noise_multiplier)
        interval = max(scale / _POINTS_PER_RUN, float(step_span) / _POINTS_PER_STEP, 1e-8)
        accountant = pld.PLDAccountant(_RELATION.ADD_OR_REMOVE_ONE, interval)
        bounds["pld"] = accountant.compose(event, steps).get_epsilon(delta)
    return bounds


def fixed(noise_multiplier: float, sampling_rate: float, steps: int, delta: float) -> dict[str, float]:
    sigma = noise_multiplier / 2  # replacing an example moves the sum by twice the clip norm
    rate = fractions.Fraction(sampling_rate)
    gaussian = dp_accounting.GaussianDpEvent(min(sigma, 1e6))  # dp-accounting's series fails on more noise
    event = dp_accounting.SampledWithoutReplacementDpEvent(rate.denominator, rate.numerator, gaussian)
    return {
        "gdp": _gaussian(math.sqrt(steps) / sigma, delta),
        "rdp": _renyi(event, steps, delta, _RELATION.REPLACE_ONE),
    }


def shuffle(noise_multiplier: float, sampling_rate: float, steps: int, delta: float) -> dict[str, float]:
    steps_per_epoch = math.ceil((1 - 1e-14) / sampling_rate)  # the margin undoes the rate's rounding
    epochs_begun = -(-steps // steps_per_epoch)
    return {"gdp": _gaussian(math.sqrt(epochs_begun) / noise_multiplier, delta)}


def _gaussian(mu: float, delta: float) -> float:
    # From Φ(−ε/μ + μ/2) ≤ δ. It needs no search, so it holds where the search would be lost in rounding.
    if not 1e-6 < mu < 1e3:
        return mu * (mu / 2 + math.sqrt(-2 * math.log(delta)))
    return dp_accounting.get_epsilon_gaussian(1 / mu, delta)


def _renyi(
    event: dp_accounting.DpEvent, steps: int, delta: float, relation: dp_accounting.NeighboringRelation
) -> float:
    with _quiet():
        accountant = rdp.RdpAccountant(neighboring_relation=relation).compose(event)
    # A divergence that rounds to zero or below would be read as perfect privacy.
    divergences = steps * (np.maximum(np.nan_to_num(accountant.rdp, nan=np.inf, posinf=np.inf), 0) + 1e-14)
    return rdp.compute_epsilon(accountant.orders, divergences, delta)[0]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """dp-accounting warns of each Rényi order that it skips, which only loosens the bound."""

    def drop(_: logging.LogRecord) -> bool:
        return False

    logging.getLogger("absl").addFilter(drop)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        logging.getLogger("absl").removeFilter(drop)
