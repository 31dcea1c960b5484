"""Noise that is drawn on the host, in float64.

Its tails do not end, and its last bits are hidden.
"""

import math
from typing import Any

import numpy as np

_TAIL = 7.0  # NumPy's normals are sound to here. Beyond, they thin out, and end near 12.
_EXPONENTIAL_BITS, _GRID_BITS = 16, 20


def exponentials(random: np.random.Generator, count: int) -> np.ndarray:
    """Standard exponentials.

    A uniform that is too small to be precise starts afresh, as the law has no memory.
    """
    uniforms = random.random(count)
    is_far = uniforms < 2.0**-_EXPONENTIAL_BITS
    drawn = -np.log(np.maximum(uniforms, 2.0**-_EXPONENTIAL_BITS))
    if is_far.any():
        drawn[is_far] += exponentials(random, int(is_far.sum()))
    return drawn


def normals(random: np.random.Generator, stddev: float, shape: tuple[int, ...]) -> np.ndarray:
    drawn = np.asarray(random.normal(0, stddev, shape))
    for place in np.flatnonzero(np.abs(drawn) > _TAIL * stddev):
        drawn.flat[place] = math.copysign(stddev * _beyond(random, _TAIL), drawn.flat[place])
    return drawn


def add_normals(values: Any, stddev: float, random: np.random.Generator) -> np.ndarray:
    """The Gaussian mechanism."""
    return on_grid(values + normals(random, stddev, np.shape(values)), stddev)


def on_grid(noisy: Any, stddev: float) -> np.ndarray:
    """Which floats a sum can reach depends on the input (Mironov 2012).

    Any input reaches all of this grid.
    """
    if not stddev:
        return np.asarray(noisy, float)
    spacing = math.ldexp(1, math.frexp(stddev)[1] - 1 - _GRID_BITS)
    return np.round(np.asarray(noisy, float) / spacing) * spacing


def _beyond(random: np.random.Generator, start: float) -> float:
    """A normal, given that it is past `start` (Marsaglia 1964)."""
    while True:
        step, allowed = exponentials(random, 2) / (start, 1)
        if step**2 < 2 * allowed:
            return start + step
