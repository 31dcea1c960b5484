"""Runs whose noise and batch size change from one phase to the next."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxdp.accounting import budget
from jaxdp.accounting.curves import Course
from jaxdp.accounting.guarantee import Guarantee


class Phase(NamedTuple):
    steps: int
    sampling_rate: float
    noise_multiplier: float


def account(phases: Sequence[Phase], delta: float, sampling: str) -> Guarantee:
    """For phases that were fixed before the run. Under shuffling they must share one rate."""
    phases = merged(phases)
    worst = max(p.sampling_rate for p in phases), min(p.noise_multiplier for p in phases), sum(p.steps for p in phases)
    rate, noise, steps = worst
    if len(phases) == 1:
        return budget.account(noise, rate, steps, delta, sampling)
    parts = _by_epoch(phases) if sampling == "shuffle" else phases
    courses = tuple(Course(part.noise_multiplier, part.sampling_rate, part.steps, sampling) for part in parts)
    found = budget.account_courses(courses, delta)
    return dataclasses.replace(found, noise_multiplier=noise, sampling_rate=rate, steps=steps, phases=tuple(phases))


def merged(phases: Sequence[Phase]) -> list[Phase]:
    """Without empty phases, unless all are, and with like neighbours joined."""
    kept: list[Phase] = []
    for phase in (phase for phase in phases if phase.steps > 0):
        joins = kept and kept[-1][1:] == phase[1:]
        kept.append(phase._replace(steps=kept.pop().steps + phase.steps) if joins else phase)
    return kept or [phases[0]._replace(steps=0)]


def _by_epoch(phases: Sequence[Phase]) -> Iterator[Phase]:
    """An example's one turn in an epoch may fall in the phase with the least noise."""
    length, start, shared = math.ceil((1 - 1e-14) / phases[0].sampling_rate), 0, dict[int, float]()
    for steps, _, noise in phases:
        first, last, start = start // length, (start + steps - 1) // length, start + steps
        shared |= {epoch: min(noise, shared.get(epoch, math.inf)) for epoch in (first, last)}
        if last - first > 1:
            yield Phase(last - first - 1, 1.0, noise)
    yield from (Phase(1, 1.0, noise) for noise in shared.values())
