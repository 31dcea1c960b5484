"""Upper bounds on ε for each sampler, by name. All are valid, so the least may be stated."""

import contextlib
import fractions
import functools
import logging
import math
from collections.abc import Iterator, Sequence

import dp_accounting
import numpy as np
from dp_accounting import rdp

from jaxdp.accounting import curves, profiles
from jaxdp.accounting.curves import Course
from jaxdp.accounting.trade_off import TradeOff

_RELATION = dp_accounting.NeighboringRelation
# Below this, the round-off of the PLD's Fourier transforms rivals δ.
_LEAST_PLD_DELTA = 1e-12
# The PLD's grid has about this many points across the whole run's loss, and across one step's.
_POINTS_PER_RUN, _POINTS_PER_STEP = 2e5, 2e4


def bounds(courses: Sequence[Course], delta: float) -> dict[str, float]:
    """For courses that follow one another, with one sampler and one size of group."""
    found, first = {"gdp": _gaussian(math.hypot(*(course.unamplified_mu for course in courses)), delta)}, courses[0]
    if first.sampling == "shuffle":
        return found
    if first.group_size == 1:
        found["rdp"] = rdp.compute_epsilon(*divergences(courses), delta)[0]
    scale = min(found.values())
    if any(course.sampling_rate < 1 for course in courses) and delta >= _LEAST_PLD_DELTA and scale > 0:
        if first.sampling == "fixed" or first.group_size > 1:
            curve = functools.reduce(TradeOff.compose, map(curves.curve, courses))
            found["fdp" if first.sampling == "fixed" else "pld"] = curve.epsilon(delta)
        elif scale < 1e5:
            found["pld"] = _poisson(courses, delta, scale)
    return found


def divergences(courses: Sequence[Course], orders: Sequence[float] | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Rényi orders, and the courses' divergence at each."""
    total = np.zeros(())
    for course in courses:
        event, relation = _step(course)
        with _quiet():
            accountant = rdp.RdpAccountant(orders, relation).compose(event)
        # A divergence that rounds to zero or below would be read as perfect privacy.
        total = total + course.steps * (np.maximum(np.nan_to_num(accountant.rdp, nan=np.inf, posinf=np.inf), 0) + 1e-14)
    return accountant.orders, total


def _step(course: Course) -> tuple[dp_accounting.DpEvent, dp_accounting.NeighboringRelation]:
    if course.sampling == "poisson":
        gaussian = dp_accounting.GaussianDpEvent(course.noise_multiplier)
        return dp_accounting.PoissonSampledDpEvent(course.sampling_rate, gaussian), _RELATION.ADD_OR_REMOVE_ONE
    rate = fractions.Fraction(course.sampling_rate)
    gaussian = dp_accounting.GaussianDpEvent(min(course.sigma, 1e6))  # dp-accounting's series fails on more noise
    event = dp_accounting.SampledWithoutReplacementDpEvent(rate.denominator, rate.numerator, gaussian)
    return event, _RELATION.REPLACE_ONE


def _poisson(courses: Sequence[Course], delta: float, scale: float) -> float:
    # A fixed grid is too coarse for a small ε, and takes gigabytes for a large one.
    step_span = max(map(curves.greatest_loss, courses))
    interval = max(scale / _POINTS_PER_RUN, step_span / _POINTS_PER_STEP, 1e-8)
    stretches = [curves.poisson_on_grid(course, interval) for course in courses if course.steps]
    return profiles.epsilon_at(profiles.on_grid(stretches, interval, delta), delta)


def _gaussian(mu: float, delta: float) -> float:
    # From Φ(−ε/μ + μ/2) ≤ δ. It needs no search, so it holds where the search would be lost in rounding.
    if not 1e-6 < mu < 1e3:
        return mu * (mu / 2 + math.sqrt(-2 * math.log(delta)))
    return dp_accounting.get_epsilon_gaussian(1 / mu, delta)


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
