"""The arithmetic of privacy profiles: tables of δ against ε.

A true profile is convex in e^ε, so its chords lie above it. Every step here moves along chords, and
so errs upwards.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxdp.accounting import convolution
from jaxdp.accounting.schedule import MOST_STEPS

# A composition's grid has at most this many points across one part's losses, and across the
# whole's.
_POINTS_PER_PART, _POINTS_PER_WHOLE = 1e5, 5e5


class Profile(NamedTuple):
    """Every pair is a guarantee. The ε rise from 0, and the δ fall."""

    epsilons: np.ndarray
    deltas: np.ndarray


class Stretch(NamedTuple):
    """Steps of one mechanism, which has a profile for each order of the neighbours."""

    forward: Profile
    backward: Profile
    times: int


def from_pairs(epsilons: ArrayLike, deltas: ArrayLike) -> Profile:
    given, bounds = np.asarray(epsilons, float).ravel(), np.clip(np.ravel(deltas), 0, 1)
    at_zero = (bounds + (1 - bounds) * np.tanh(given / 2)).min(initial=1)
    return ordered(np.append(0, given), np.append(at_zero, bounds))


def ordered(epsilons: np.ndarray, deltas: np.ndarray) -> Profile:
    """The pairs with ε from 0 up, and each δ lowered to the least one before it."""
    order = np.lexsort((deltas, epsilons))
    distinct, first = np.unique(epsilons[order], return_index=True)
    whole = Profile(distinct, np.minimum.accumulate(deltas[order])[first])
    grid = np.append(0, distinct[distinct > 0])
    return Profile(grid, np.append(delta_at(whole, grid[:1]), whole.deltas[distinct > 0]))


def convex(profile: Profile) -> Profile:
    """Without the pairs that lie above a chord between two others, which those two imply."""
    kept: list[tuple[float, float]] = []
    for epsilon, delta in zip(*profile, strict=True):
        while len(kept) > 1:
            (first, first_delta), (middle, middle_delta) = kept[-2:]
            if middle_delta < delta + (first_delta - delta) * math.expm1(
                middle - epsilon
            ) / math.expm1(first - epsilon):
                break
            kept.pop()
        kept.append((epsilon, delta))
    return Profile(*np.array(kept).T)


def delta_at(profile: Profile, epsilons: np.ndarray) -> np.ndarray:
    """The chords' heights. Past the last pair, δ stays as it is."""
    grid = np.append(profile.epsilons, profile.epsilons[-1] + 1)
    deltas = np.append(profile.deltas, profile.deltas[-1])
    inside = np.minimum(epsilons, grid[-2])
    left = np.minimum(np.searchsorted(grid, inside, "right"), len(grid) - 1) - 1
    to_go = np.expm1(inside - grid[left + 1]) / np.expm1(grid[left] - grid[left + 1])
    return deltas[left + 1] + to_go * (deltas[left] - deltas[left + 1])


def epsilon_at(profile: Profile, delta: float) -> float:
    grid, deltas = profile
    right = int(np.searchsorted(-deltas, -delta))
    if right in (0, len(grid)):
        return math.inf if right else 0.0
    to_go = (delta - deltas[right]) / (deltas[right - 1] - deltas[right])
    return float(grid[right] + math.log1p(to_go * math.expm1(grid[right - 1] - grid[right])))


def compose(first: Profile, second: Profile) -> Profile:
    """Of two mechanisms, each of which has its profile in both orders of the neighbours."""
    first, second = _trimmed(first), _trimmed(second)
    interval = _interval(max(first.epsilons[-1], second.epsilons[-1]), 0)
    return on_grid([Stretch(first, first, 1), Stretch(second, second, 1)], interval)


def repeat(forward: Profile, backward: Profile, times: int) -> Profile:
    """Composes a mechanism that has a profile for each order of the neighbours.

    The result covers both orders.
    """
    reach = max(_trimmed(side).epsilons[-1] for side in (forward, backward))
    if max(forward.deltas[-1], backward.deltas[-1]) >= 1:
        return from_pairs(0, 1)
    fine, span = _interval(reach, 0), 0.0
    for order in (forward, backward), (backward, forward):
        step = _losses(Stretch(*order, times), fine)
        losses = fine * step.places
        span = max(
            span, times * (step.masses @ losses) + 10 * math.sqrt(times * (step.masses @ losses**2))
        )
    return on_grid([Stretch(forward, backward, times)], _interval(reach, span))


def on_grid(stretches: Sequence[Stretch], interval: float, least_delta: float = 1e-12) -> Profile:
    """Composes with every loss a multiple of `interval`. The result covers both orders."""
    orders = [stretches]
    if any(forward is not backward for forward, backward, _ in stretches):
        orders.append([Stretch(backward, forward, times) for forward, backward, times in stretches])
    results = [
        from_pairs(
            *convolution.total(
                [_losses(stretch, interval) for stretch in order], interval, least_delta
            )
        )
        for order in orders
    ]
    grid = functools.reduce(np.union1d, (result.epsilons for result in results))
    return Profile(grid, np.max([delta_at(result, grid) for result in results], axis=0))


def _trimmed(profile: Profile) -> Profile:
    """Without the far tail, which would only coarsen a grid."""
    end = np.argmax(profile.deltas <= profile.deltas[-1] + convolution.TAIL / MOST_STEPS) + 1
    return Profile(profile.epsilons[:end], profile.deltas[:end])


def _interval(part: float, whole: float) -> float:
    return max(part / _POINTS_PER_PART, whole / _POINTS_PER_WHOLE, 1e-12)


def _losses(stretch: Stretch, interval: float) -> convolution.Losses:
    """The chances of the privacy losses on a grid (Doroshenko et al. 2022)."""
    forward, backward = _trimmed(stretch.forward), _trimmed(stretch.backward)

    def above_zero(profile: Profile) -> np.ndarray:
        falls = -np.diff(
            delta_at(profile, interval * np.arange(math.ceil(profile.epsilons[-1] / interval) + 3))
        )
        return np.maximum(falls[:-1] - math.exp(-interval) * falls[1:], 0) / -math.expm1(-interval)

    # A negative loss is a positive one in the other order, whose small δ keep their digits.
    positive, mirrored = above_zero(forward), above_zero(backward)
    negative = mirrored * np.exp(-interval * np.arange(1, len(mirrored) + 1))
    rest = max(1 - forward.deltas[-1] - positive.sum() - negative.sum(), 0)
    masses = np.concatenate([negative[::-1], [rest], positive])
    return convolution.Losses(masses, -len(negative), forward.deltas[-1], stretch.times)
