"""Upper bounds on ε for each sampler, by name. All are valid, so the least may be stated."""

import contextlib
import fractions
import logging
import math
from collections.abc import Iterator

import dp_accounting
import numpy as np
from dp_accounting import pld, rdp

from jaxdp.accounting import curves
from jaxdp.accounting.curves import Course

_RELATION = dp_accounting.NeighboringRelation
# Below this, the round-off of the PLD's Fourier transforms rivals δ.
_LEAST_PLD_DELTA = 1e-12
# The PLD's grid has about this many points across the whole run's loss, and across one step's.
_POINTS_PER_RUN, _POINTS_PER_STEP = 2e5, 2e4


def bounds(course: Course, delta: float) -> dict[str, float]:
    found = {"gdp": _gaussian(course.unamplified_mu, delta)}
    if course.sampling == "shuffle":
        return found
    if course.group_size == 1:
        found["rdp"] = _renyi(*_step(course), course.steps, delta)
    scale = min(found.values())
    if course.sampling_rate < 1 and delta >= _LEAST_PLD_DELTA and scale > 0:
        if course.sampling == "fixed" or course.group_size > 1:
            found["fdp" if course.sampling == "fixed" else "pld"] = curves.curve(course).epsilon(delta)
        elif scale < 1e5:
            found["pld"] = _poisson(course, delta, scale)
    return found


def _step(course: Course) -> tuple[dp_accounting.DpEvent, dp_accounting.NeighboringRelation]:
    if course.sampling == "poisson":
        gaussian = dp_accounting.GaussianDpEvent(course.noise_multiplier)
        return dp_accounting.PoissonSampledDpEvent(course.sampling_rate, gaussian), _RELATION.ADD_OR_REMOVE_ONE
    rate = fractions.Fraction(course.sampling_rate)
    gaussian = dp_accounting.GaussianDpEvent(min(course.sigma, 1e6))  # dp-accounting's series fails on more noise
    event = dp_accounting.SampledWithoutReplacementDpEvent(rate.denominator, rate.numerator, gaussian)
    return event, _RELATION.REPLACE_ONE


def _poisson(course: Course, delta: float, scale: float) -> float:
    # A fixed grid is too coarse for a small ε, and takes gigabytes for a large one.
    step_span = np.logaddexp(0, math.log(course.sampling_rate) + 0.5 / course.sigma**2 + 10 / course.sigma)
    interval = max(scale / _POINTS_PER_RUN, float(step_span) / _POINTS_PER_STEP, 1e-8)
    event, relation = _step(course)
    return pld.PLDAccountant(relation, interval).compose(event, course.steps).get_epsilon(delta)


def _gaussian(mu: float, delta: float) -> float:
    # From Φ(−ε/μ + μ/2) ≤ δ. It needs no search, so it holds where the search would be lost in rounding.
    if not 1e-6 < mu < 1e3:
        return mu * (mu / 2 + math.sqrt(-2 * math.log(delta)))
    return dp_accounting.get_epsilon_gaussian(1 / mu, delta)


def _renyi(
    event: dp_accounting.DpEvent, relation: dp_accounting.NeighboringRelation, steps: int, delta: float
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
