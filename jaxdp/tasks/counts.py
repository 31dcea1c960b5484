"""The sums over held-out rows from which a classifier's figures follow."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

# Of the log odds. The first and the last bin reach to infinity.
_BIN_WIDTH, _REACH = 0.5, 10
MIDDLES = np.arange(-_REACH, _REACH, _BIN_WIDTH) + _BIN_WIDTH / 2
CALIBRATION_EDGES = np.array([0, 0.01, 0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 0.97, 0.99, 1])
_MOST_SURPRISE = 6  # that a row's log loss counts for under noise, beyond that of a guess


class Ranking(NamedTuple):
    """For one class: how many of its own rows, and of the others, the model gives each log odds.

    Every class is ranked, or of two classes, only the second.
    """

    log_odds: np.ndarray  # rising
    others: np.ndarray
    own: np.ndarray


class Counts(NamedTuple):
    # For each true class, the wrong answers and the right ones. The last row is for rows whose
    # class the model lacks.
    answers: Any
    # For each ranked class, its AUC less a half, times the fewer of its own rows and the others.
    leads: Any
    # By a probability's range, whether it came true, and the range's two edges, between which a
    # row is split. The probability is the second class's, or of more classes, the likeliest's.
    calibration: Any
    stated: Any  # the sum of those probabilities
    loss: Any


def exact_counts(logits: np.ndarray, labels: np.ndarray) -> tuple[Counts, list[Ranking]]:
    return _count(logits, labels, np.ones(len(labels)), math.inf)


def bounded_counts(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[Counts, np.ndarray]:
    """With a histogram for each ranked class, as (classes, 2, bins).

    Guarantee: rows whose weights add up to 1 move each array by at most its `sensitivities`.
    """
    counts, rankings = _count(logits, labels, weights, _loss_cap(logits.shape[1]))
    histograms = []
    for log_odds, *sides in rankings:
        bins = np.floor((log_odds + _REACH) / _BIN_WIDTH).clip(0, len(MIDDLES) - 1).astype(int)
        histograms.append([np.bincount(bins, side, len(MIDDLES)) for side in sides])
    return counts, np.array(histograms, float)


def sensitivities(num_classes: int) -> list[float]:
    """In L2, of each of the counts and then of the histograms.

    A row moves an AUC by at most 1 over the rows on its side. So it moves its own class's lead by
    at most 1, and that of a class with a share p by at most min(1, p / (1 − p)). The squares of
    those add up to at most 2.
    """
    if num_classes == 2:
        return [1, 1, 1, 1, _loss_cap(2), 1]
    return [1, math.sqrt(3), 1, 1, _loss_cap(num_classes), math.sqrt(num_classes)]


def area_under_roc(ranking: Ranking) -> float:
    """The chance that one of the class's rows outranks another row. A tie counts half."""
    pairs = ranking.own.sum() * ranking.others.sum()
    below = ranking.others.cumsum() - ranking.others / 2
    return float(ranking.own @ below / pairs) if pairs > 0 else 0.5


def _loss_cap(num_classes: int) -> float:
    return _MOST_SURPRISE + math.log(num_classes)


def _count(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, loss_cap: float
) -> tuple[Counts, list[Ranking]]:
    logits = np.nan_to_num(logits.astype(np.float64)).clip(-1e30, 1e30)
    num_classes, known = logits.shape[1], labels >= 0
    cells = 2 * np.where(known, labels, num_classes) + (logits.argmax(axis=1) == labels)
    answers = np.bincount(cells, weights, 2 * num_classes + 2).reshape(-1, 2).astype(float)
    logits, labels, weights = logits[known], labels[known], weights[known]
    rankings = [
        _ranking(logits, label, labels == label, weights)
        for label in ([1] if num_classes == 2 else range(num_classes))
    ]
    leads = [(area_under_roc(one) - 0.5) * min(one.own.sum(), one.others.sum()) for one in rankings]
    log_chances, rows = special.log_softmax(logits, axis=1), np.arange(len(labels))
    answer = np.ones_like(labels) if num_classes == 2 else logits.argmax(axis=1)
    chances = np.exp(log_chances[rows, answer])
    calibration = _calibration(chances, answer == labels, weights)
    loss = weights @ np.minimum(-log_chances[rows, labels], loss_cap)
    return Counts(answers, np.array(leads), calibration, weights @ chances, loss), rankings


def _ranking(logits: np.ndarray, label: int, is_own: np.ndarray, weights: np.ndarray) -> Ranking:
    log_odds = logits[:, label] - special.logsumexp(np.delete(logits, label, axis=1), axis=1)
    values, places = np.unique(log_odds, return_inverse=True)
    return Ranking(values, *(np.bincount(places, weights * side) for side in (~is_own, is_own)))


def _calibration(chances: np.ndarray, came_true: np.ndarray, weights: np.ndarray) -> np.ndarray:
    ranges = np.searchsorted(CALIBRATION_EDGES[1:-1], chances)
    upper = ((chances - CALIBRATION_EDGES[ranges]) / np.diff(CALIBRATION_EDGES)[ranges]).clip(0, 1)
    cells = np.zeros((len(CALIBRATION_EDGES) - 1, 2, 2))
    np.add.at(cells, (ranges, came_true.astype(int)), weights[:, None] * np.c_[1 - upper, upper])
    return cells
