"""What people judge a classifier by, beside its accuracy: ranking, calibration and recall.

Each figure follows from counts of the held-out rows, which may be exact or noisy.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

MOST_CLASSES = 100
# Of the log odds, for noisy counts. The first and the last bin reach to infinity.
_BIN_WIDTH, _REACH = 0.5, 10
_MIDDLES = np.arange(-_REACH, _REACH, _BIN_WIDTH) + _BIN_WIDTH / 2
_CLEAR = 4  # standard deviations, for a bin to count as holding rows
_CURVE_POINTS, _CALIBRATION_EDGES = 200, (0.01, 0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 0.97, 0.99)
_REDRAWS = 50


class Ranking(NamedTuple):
    """For one class: how many of its own rows, and of the others, the model gives each log odds."""

    log_odds: np.ndarray  # rising
    others: np.ndarray
    own: np.ndarray


class Counts(NamedTuple):
    # For each true class, the wrong answers and the right ones. The last row is for rows whose
    # class the model lacks.
    answers: np.ndarray
    rankings: list[Ranking]  # of each class, or of two classes, only the second


class Quality(NamedTuple):
    """A figure is None if too few held-out rows have the classes that it needs."""

    figures: dict[str, float | None]
    noise: dict[str, float]  # about the standard deviation of the noise in each figure
    recall: list[float | None]
    shares: list[float]  # of the rows, in each class
    curves: dict[str, list[list[float]]]


def exact_counts(logits: np.ndarray, labels: np.ndarray) -> Counts:
    known, rankings = labels >= 0, []
    for label in _ranked_classes(logits):
        values, places = np.unique(_log_odds(logits[known], label), return_inverse=True)
        is_own = labels[known] == label
        rankings.append(Ranking(values, np.bincount(places, ~is_own), np.bincount(places, is_own)))
    return Counts(_answers(logits, labels, np.ones(len(labels))), rankings)


def binned_counts(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The answers, and a histogram for each ranked class, as (classes, 2, bins).

    Guarantee: a row adds its weight to one of the answers, and to at most one bin of each
    histogram.
    """
    histograms = []
    for label in _ranked_classes(logits):
        places = np.floor((_log_odds(logits, label) + _REACH) / _BIN_WIDTH)
        cells = (labels == label) * len(_MIDDLES) + places.clip(0, len(_MIDDLES) - 1).astype(int)
        histograms.append(np.bincount(cells, np.where(labels >= 0, weights, 0), 2 * len(_MIDDLES)))
    return _answers(logits, labels, weights), np.reshape(histograms, (-1, 2, len(_MIDDLES)))


def noisy_quality(
    answers: np.ndarray, histograms: np.ndarray, stddevs: tuple[float, float]
) -> Quality:
    """From `binned_counts`, each with noise of its standard deviation."""

    def measured(answers: np.ndarray, histograms: np.ndarray) -> Quality:
        # Most bins are empty, and their noise would swamp the rest. Those beside a full one
        # hold the tails, which matter most to a ranking.
        is_full = histograms.sum(axis=1) > _CLEAR * math.sqrt(2) * stddevs[1]
        is_held = ndimage.binary_dilation(is_full, np.ones((1, 3)))
        rankings = [
            Ranking(_MIDDLES[held], *counts[:, held])
            for counts, held in zip(histograms, is_held, strict=True)
        ]
        return quality(Counts(answers, rankings), least=_CLEAR * math.sqrt(2) * stddevs[0])

    # How far as much noise again moves each figure. It reads no row, and so costs no privacy.
    random = np.random.default_rng(0)
    redrawn = [
        measured(random.normal(answers, stddevs[0]), random.normal(histograms, stddevs[1])).figures
        for _ in range(_REDRAWS)
    ]
    found = measured(answers, histograms)
    noise = {}
    for name, figure in found.figures.items():
        moves = [
            other - figure
            for one in redrawn
            if figure is not None and (other := one[name]) is not None
        ]
        if moves:
            noise[name] = float(np.sqrt(np.mean(np.square(moves))))
    return found._replace(noise=noise)


def quality(counts: Counts, least: float = 0) -> Quality:
    """A class with `least` rows or fewer has no recall, and is left out of the means."""
    sizes = counts.answers.sum(axis=1)
    if sizes[-1] <= least:  # it is nearly always empty
        sizes[-1] = 0
    sizes = sizes.clip(0)
    shares, is_seen = sizes[:-1] / max(sizes.sum(), 1), sizes[:-1] > least
    recall = [
        float(np.clip(right / size, 0, 1)) if seen else None
        for right, size, seen in zip(counts.answers[:, 1], sizes, is_seen, strict=False)
    ]
    ranked = [
        (ranking, share)
        for ranking, share, seen in zip(
            counts.rankings[::-1], shares[::-1], is_seen[::-1], strict=False
        )
        if seen and min(ranking.own.sum(), ranking.others.sum()) > least
    ]
    curves = [_roc_and_precision(ranking) for ranking, _ in ranked]
    calibration = _calibration(counts.rankings, least)
    figures = {
        "auc": _mean([_auc(ranking) for ranking, _ in ranked]),
        "average_precision": _mean([np.diff(tpr) @ precision[1:] for _, tpr, precision in curves]),
        "log_loss": _log_loss(counts.rankings),
        "calibration_error": _calibration_error(calibration),
        "mean_probability": _mean_probability(counts.rankings, least),
        "baseline_accuracy": float(shares.max()),
        "baseline_average_precision": _mean([share for _, share in ranked]),
        "baseline_log_loss": float(special.entr(shares / max(shares.sum(), 1e-9)).sum()),
    }
    drawn = {"calibration": calibration[:, :2].tolist()}
    if len(counts.rankings) == len(curves) == 1:
        fpr, tpr, precision = curves[0]
        kept = np.unique(
            np.searchsorted(fpr + tpr, np.linspace(0, 2, _CURVE_POINTS)).clip(max=len(fpr) - 1)
        )
        drawn["roc"] = np.c_[fpr, tpr][kept].tolist()
        drawn["precision_recall"] = np.c_[tpr, precision][kept[1:]].tolist()
    return Quality(figures, {}, recall, shares.tolist(), drawn)


def _ranked_classes(logits: np.ndarray) -> range:
    return range(1, 2) if logits.shape[1] == 2 else range(logits.shape[1])


def _log_odds(logits: np.ndarray, label: int) -> np.ndarray:
    logits = np.nan_to_num(logits.astype(np.float64)).clip(-1e30, 1e30)
    return logits[:, label] - special.logsumexp(np.delete(logits, label, axis=1), axis=1)


def _answers(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    num_classes = logits.shape[1]
    cells = 2 * np.where(labels < 0, num_classes, labels) + (logits.argmax(axis=1) == labels)
    return np.bincount(cells, weights, 2 * num_classes + 2).reshape(-1, 2).astype(float)


def _mean(shares: list[float]) -> float | None:
    return float(np.clip(np.mean(shares), 0, 1)) if shares else None


def _auc(ranking: Ranking) -> float:
    """The chance that one of the class's rows outranks another row. A tie counts half."""
    below = ranking.others.cumsum() - ranking.others / 2
    return float(ranking.own @ below / (ranking.own.sum() * ranking.others.sum()))


def _roc_and_precision(ranking: Ranking) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The false and true positive rates, and the precision, as the threshold falls."""
    false, true = (
        np.maximum.accumulate(np.r_[0, counts[::-1].cumsum()]).clip(0, counts.sum())
        for counts in (ranking.others, ranking.own)
    )
    return false / false[-1], true / true[-1], true / np.maximum(true + false, 1e-9)


def _log_loss(rankings: list[Ranking]) -> float | None:
    sides = [(one.own, one.log_odds) for one in rankings]
    if len(rankings) == 1:
        sides.append((rankings[0].others, -rankings[0].log_odds))
    rows = sum(counts.sum() for counts, _ in sides)
    total = sum(counts @ np.logaddexp(0, -log_odds) for counts, log_odds in sides)
    return max(float(total / rows), 0) if rows > 0 else None


def _mean_probability(rankings: list[Ranking], least: float) -> float | None:
    """Of the second of two classes."""
    rows = rankings[0].own + rankings[0].others
    if len(rankings) > 1 or rows.sum() <= least:
        return None
    return float(np.clip(special.expit(rankings[0].log_odds) @ rows / rows.sum(), 0, 1))


def _calibration(rankings: list[Ranking], least: float) -> np.ndarray:
    """For each range of probabilities: their mean, how often they came true, and their number."""
    log_odds, others, own = map(np.concatenate, zip(*rankings, strict=True))
    stated = special.expit(log_odds)
    ranges = np.searchsorted(_CALIBRATION_EDGES, stated)
    rows, expected, true = (
        np.bincount(ranges, x) for x in (own + others, stated * (own + others), own)
    )
    held = rows > least
    return np.c_[
        (expected[held] / rows[held]).clip(0, 1), (true[held] / rows[held]).clip(0, 1), rows[held]
    ]


def _calibration_error(calibration: np.ndarray) -> float | None:
    stated, true, rows = calibration.T
    return float(np.abs(stated - true) @ rows / rows.sum()) if len(rows) else None
