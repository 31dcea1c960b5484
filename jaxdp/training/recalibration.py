"""Corrects a classifier's probabilities, which clipping makes too sure, from noisy statistics.

Clipping shortens the gradients of the examples that the model gets wrong. So training goes on
sharpening its answers, and makes rare outcomes look rarer still.
"""

import math

import numpy as np
from scipy import optimize, special

from jaxdp.plan.statistics import Noise

_LOG_ODDS = np.arange(-24.0, 25.0)  # the middle of each bin
_SCALES = np.geomspace(1 / 16, 2, 11)
_CLEAR = 3  # standard deviations, for a bin to count as holding rows
_REWEIGHTINGS = 3


def fit_correction(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, noise: Noise
) -> tuple[float, float]:
    """Returns a factor for the logits, and a shift for the last class's. Only two classes get one.

    Guarantee: it is one Gaussian mechanism, for units whose rows' `weights` add up to at most 1.
    A negative label is a blank.
    """
    logits = np.nan_to_num(logits.astype(np.float64)).clip(-1e30, 1e30)
    weights = np.where(labels >= 0, weights, 0)
    if logits.shape[1] == 2:
        return _scale_and_shift(logits[:, 1] - logits[:, 0], labels.clip(0), weights, noise)
    return _scale(logits, labels, weights, noise), 0.0


def _scale_and_shift(
    log_odds: np.ndarray, labels: np.ndarray, weights: np.ndarray, noise: Noise
) -> tuple[float, float]:
    """Platt's logistic fit, to a noisy histogram of the log odds for each label."""
    bins = np.round(log_odds - _LOG_ODDS[0]).clip(0, len(_LOG_ODDS) - 1).astype(int)
    counts = np.bincount(labels * len(_LOG_ODDS) + bins, weights, 2 * len(_LOG_ODDS))
    negatives, positives = noise.add(counts, 1).reshape(2, -1)
    is_held = negatives + positives > _CLEAR * math.sqrt(2) * noise.multiplier
    middles, positives, totals = (
        _LOG_ODDS[is_held],
        positives[is_held],
        (negatives + positives)[is_held],
    )

    def chances(fit: np.ndarray) -> np.ndarray:
        return special.expit(np.exp(fit[0]) * middles + fit[1])

    def errors(fit: np.ndarray, stddevs: np.ndarray) -> np.ndarray:
        # The last two draw the fit towards no correction, where the counts say little.
        return np.r_[(positives - totals * chances(fit)) / stddevs, fit]

    # Noisy counts can be negative, which would leave a likelihood unbounded. So fit their squares.
    fit = np.zeros(2)
    shares = ((positives.clip(0) + 1) / (totals + 2)).clip(0, 1)
    for _ in range(_REWEIGHTINGS):
        stddevs = np.sqrt(totals * shares * (1 - shares) + noise.multiplier**2 + 1)
        fit = optimize.least_squares(errors, fit, args=(stddevs,)).x
        shares = chances(fit)
    return math.exp(fit[0]), float(fit[1])


def _scale(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, noise: Noise) -> float:
    """The factor at which the mean stated probability is the accuracy."""
    is_right = logits.argmax(axis=1) == labels
    excess = [
        weights @ (special.softmax(scale * logits, axis=1).max(axis=1) - is_right)
        for scale in _SCALES
    ]
    # It grows with the factor, but for the noise.
    noisy = optimize.isotonic_regression(noise.add(np.array(excess), len(_SCALES))).x
    return float(np.exp(np.interp(0, noisy, np.log(_SCALES))))
