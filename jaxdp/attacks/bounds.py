"""A lower bound on ε from independent trials of a mechanism on two neighbouring data sets."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from jaxdp.attacks.metrics import checked_scores
from jaxdp.errors import InputError, require_share, spelt

_CHOOSING_SHARE = 0.2


def epsilon_lower_bound(
    scores_in: ArrayLike,
    scores_out: ArrayLike,
    *,
    delta: float,
    confidence: float = 0.95,
    threshold: float | None = None,
) -> float:
    """An empirical lower bound: ε ≥ ln((1 − δ − FNR) / FPR) or its mirror image, at
    Clopper-Pearson's bounds.

    Guarantee: for an (ε, δ)-private mechanism, the result exceeds ε with probability at most 1 −
    confidence.

    Args:
        scores_in, scores_out: an attack's score in each independent trial, with and without the
            example. Higher means "in".
        delta: δ, which may be 0.
        confidence: split between the two error rates.
        threshold: scores above it count as "in". It must be fixed before the trials are seen. By
            default a random fifth of the trials choose it, and are left out of the bound.

    Returns:
        The lower bound on ε.

    Example:
        >>> round(epsilon_lower_bound([1] * 1000, [0] * 1000, delta=1e-5, threshold=0.5), 2)
        5.6
    """
    require_share(confidence=confidence)
    check_delta(delta)
    inside, outside = checked_scores(scores_in=scores_in, scores_out=scores_out)
    tail = (1 - confidence) / 2
    if threshold is None:
        # The trials may come sorted. Any order that ignores their scores will do.
        random = np.random.default_rng(0)
        (some_in, inside), (some_out, outside) = (
            np.split(random.permutation(side), [math.ceil(_CHOOSING_SHARE * len(side))])
            for side in (inside, outside)
        )
        threshold = best_threshold(np.sort(some_in), np.sort(some_out), delta, tail)
    elif math.isnan(threshold):
        raise InputError("threshold is NaN. Give a score, or leave it out.")
    fnr, fpr = (
        stats.beta.isf(tail, wrong.sum() + 1, (~wrong).sum()) if not wrong.all() else 1.0
        for wrong in (inside <= threshold, outside > threshold)
    )
    return float(_epsilon(fnr, fpr, delta))


def check_delta(delta: float) -> None:
    if not 0 <= delta < 1:
        raise InputError(
            f"{spelt('delta')}={delta} is out of range. "
            "Use a number from 0 to under 1, such as 1e-5."
        )


def _epsilon(fnr: np.ndarray | float, fpr: np.ndarray | float, delta: float) -> np.ndarray:
    return np.log(np.maximum(np.maximum((1 - delta - fnr) / fpr, (1 - delta - fpr) / fnr), 1))


def best_threshold(inside: np.ndarray, outside: np.ndarray, delta: float, tail: float) -> float:
    """The gap between sorted scores with the best bound, at Wilson's interval, which is quick."""
    values = np.unique(np.nan_to_num(np.concatenate([inside, outside])))
    gaps = values[:-1] / 2 + values[1:] / 2 if len(values) > 1 else values
    z = stats.norm.isf(tail)

    def upper(errors: np.ndarray, count: int) -> np.ndarray:
        return (errors + z**2 / 2 + z * np.sqrt(errors * (1 - errors / count) + z**2 / 4)) / (
            count + z**2
        )

    missed = np.searchsorted(inside, gaps, "right")
    accused = len(outside) - np.searchsorted(outside, gaps, "right")
    fnr, fpr = upper(missed, len(inside)), upper(accused, len(outside))
    return float(gaps[np.lexsort((-fnr - fpr, _epsilon(fnr, fpr, delta)))[-1]])
