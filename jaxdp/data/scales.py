"""Finds where each column's numbers lie, whatever their size and offset, from their quartiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdp.data.census import Census

_QUARTILES = np.array([0.25, 0.5, 0.75])
# The search covers both signs, from the least size to 2 to this power times that.
_LEAST, _DOUBLINGS, _STEPS = 2.0**-40, 100, 32
_RESOLUTION = 2e-7  # of that search, as a share of a value
_NORM = float(np.linalg.norm(np.maximum(_QUARTILES, 1 - _QUARTILES)))
_COUNT_SHARE = 0.05  # of the search's budget
# A step can err only within this many standard deviations of its noise from the quartile.
_SURE = 3.2
_NORMAL_RANGE = 1.35  # between a normal law's quartiles, in standard deviations
_SKEWED, _FAR = 2, 20  # ratios of the two quartiles' distances from the median
_LEAST_GAP = 9  # before a code. Noise can leave a small count's quartiles lopsided too.
# More columns than this may share one scale, which needs this of the census. No scale needs less.
MOST_OWN_SCALES, POOLED_PRECISION = 48, 230
_PRECISION = 170  # that one column needs of the census


class Scale(NamedTuple):
    """Where most of a column's values lie."""

    centre: float
    spread: float
    # For skewed amounts, the two above are of asinh(value / unit), which is about a logarithm.
    unit: float | None = None
    # A quartile that lies far from the rest. A table reads the values out there as missing.
    blank: float | None = None


def precision_for(columns: int) -> float:
    return _PRECISION * math.sqrt(columns)


def exact_scale(values: np.ndarray) -> Scale | None:
    known = values[np.isfinite(values)]
    if not len(known):
        return None
    return _scale(*np.quantile(known, _QUARTILES, method="inverted_cdf").tolist())


def noisy_scales(columns: Sequence[np.ndarray], census: Census, share: float) -> list[Scale | None]:
    """Each column has a row for each unit, with one value or several. NaN is a missing value.

    Guarantee: the columns are read only through the census's tallies.
    """
    if not columns:
        return []
    weights = [1 / column[0].size for column in columns]
    ordered = [np.sort(column[~np.isnan(column)]) for column in columns]
    sizes = np.array([len(values) for values in ordered]) * weights
    counted = census.tally(sizes, share * _COUNT_SHARE, math.sqrt(len(columns))).counts

    # Bisection. Each step asks on which side of its middle each quartile lies.
    step_share, norm = share * (1 - _COUNT_SHARE) / _STEPS, _NORM * math.sqrt(len(columns))
    places = np.zeros((len(columns), len(_QUARTILES)))
    for step in range(1, _STEPS + 1):
        below = [
            weight * np.searchsorted(values, _value_at(own), "right")
            for values, own, weight in zip(ordered, places, weights, strict=True)
        ]
        excess = census.tally(below - np.outer(sizes, _QUARTILES), step_share, norm).counts
        places -= np.sign(excess) * _DOUBLINGS / 2**step
    has_enough = counted * _QUARTILES[0] > _SURE * census.stddev(step_share, norm)
    return [
        _scale(*np.sort(_value_at(own))) if enough else None
        for own, enough in zip(places, has_enough, strict=True)
    ]


def standardised(values: np.ndarray, scale: Scale) -> np.ndarray:
    return (_straightened(values, scale.unit) - scale.centre) / scale.spread


def softly_standardised(values: np.ndarray, scale: Scale) -> np.ndarray:
    """It is about a straight line over three spreads, and a logarithm beyond, up to 6."""
    return (3 * np.arcsinh(standardised(values, scale) / 3)).clip(-6, 6)


def _value_at(places: np.ndarray) -> np.ndarray:
    return np.sign(places) * _LEAST * (2 ** np.abs(places) - 1)


def _straightened(values: np.ndarray, unit: float | None) -> np.ndarray:
    return values if unit is None else np.arcsinh(values / unit)


def _scale(low: float, middle: float, high: float) -> Scale | None:
    """None for a column that mostly holds one value, as far as the search can tell."""
    if high - low <= max(_LEAST, _RESOLUTION * abs(middle)):
        return None
    # A quartile far beyond a tight cluster is a code for a missing value, such as -999 or 9999.
    below, above, least = middle - low, high - middle, max(_LEAST, _RESOLUTION * abs(middle))
    blank = None
    if least < above < below / _FAR and below > max(abs(middle) / 2, _LEAST_GAP):
        blank, low = float(low), middle - above
    elif least < below < min(above / _FAR, abs(middle) / 10) and above > max(
        3 * abs(middle), 10 * _LEAST_GAP
    ):
        blank, high = float(high), middle + below
    unit = None
    if blank is None and low > _LEAST and high - middle > _SKEWED * (middle - low):
        unit = float(low / 8)
    start, end = _straightened(np.array([low, high]), unit).tolist()
    return Scale((start + end) / 2, (end - start) / _NORMAL_RANGE, unit, blank)
