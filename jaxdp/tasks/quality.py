"""What people judge a classifier by, beside its accuracy: ranking, calibration and recall.

Each figure follows from counts of the held-out rows, which may be exact or noisy.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from jaxdp.tasks.counts import CALIBRATION_EDGES, MIDDLES, Counts, Ranking, area_under_roc

MOST_CLASSES = 100
_CLEAR = 4  # standard deviations, for a count to stand for any rows
_FULL_CLASS = 12  # standard deviations of a bin, for a class's histogram to have a shape
_MOST_NOISE = 0.1  # in a figure that is shown. For the log loss, of a loss of 1 or more.
_CURVE_POINTS, _REDRAWS = 200, 50


class Quality(NamedTuple):
    """A figure is None if there are too few held-out rows to measure it."""

    figures: dict[str, float | None]
    noise: dict[str, float]  # about the standard deviation of the noise in each figure
    recall: list[float | None]
    shares: list[float]  # of the rows, in each class
    curves: dict[str, list[list[float]]]


def noisy_quality(counts: Counts, histograms: np.ndarray, stddevs: Sequence[float]) -> Quality:
    """From `bounded_counts`. `stddevs` has the noise in each of the counts, then the histograms."""

    def measured(*arrays: np.ndarray) -> Quality:
        counts, rankings = Counts(*arrays[:-1]), _clear_rankings(arrays[-1], stddevs[-1])
        return quality(counts, rankings, Counts(*stddevs[:-1]), stddevs[-1])

    # How far as much noise again moves each figure. It reads no row, and so costs no privacy.
    random, arrays = np.random.default_rng(0), [*counts, histograms]
    redrawn = [measured(*map(random.normal, arrays, stddevs)).figures for _ in range(_REDRAWS)]
    found = measured(*arrays)
    figures, noise = dict(found.figures), {}
    for name, figure in found.figures.items():
        others = [other for one in redrawn if (other := one[name]) is not None]
        if figure is not None and others:
            noise[name] = float(np.sqrt(np.mean(np.square(np.subtract(others, figure)))))
    if (auc := figures["auc"]) is not None and "average_precision" in noise:
        # Rows that share a bin are tied. The AUC has no bins, so it shows how much that hides.
        binned = [area_under_roc(one) for one in _clear_rankings(histograms, stddevs[-1])]
        hidden = max(abs(auc - float(np.mean(binned))) - 2 * noise["auc"], 0)
        noise["average_precision"] = math.hypot(noise["average_precision"], 2 * hidden)
    for name, figure in found.figures.items():
        is_hidden = noise.get(name, math.inf) > _MOST_NOISE * max(figure or 0, 1)
        if is_hidden and not name.startswith("baseline_"):
            figures[name] = None
            noise.pop(name, None)
    curves = found.curves
    if figures["average_precision"] is None:
        curves = {"calibration": curves["calibration"]}
    return found._replace(figures=figures, noise=noise, curves=curves)


def quality(
    counts: Counts, rankings: list[Ranking], stddevs: Counts | None = None, bin_stddev: float = 0
) -> Quality:
    """A class whose rows are lost in the noise has no recall, and is left out of the means."""
    least = _CLEAR * math.sqrt(2) * float(stddevs.answers) if stddevs else 0
    sizes = counts.answers.sum(axis=1)
    if sizes[-1] <= least:  # it is nearly always empty
        sizes[-1] = 0
    sizes = sizes.clip(0)
    shares, is_seen = sizes[:-1] / max(sizes.sum(), 1), sizes[:-1] > least
    recall = [
        float(np.clip(right / size, 0, 1)) if seen else None
        for right, size, seen in zip(counts.answers[:, 1], sizes, is_seen, strict=False)
    ]
    labelled = sizes[:-1].sum()
    # Of each ranked class, its own rows or the others, whichever are fewer.
    fewer = np.minimum(sizes[:-1], labelled - sizes[:-1])[-len(rankings) :]
    (ranked,) = np.nonzero(fewer > least)
    curves = []
    if all(_has_shape(rankings[n], _FULL_CLASS * bin_stddev) for n in ranked):
        curves = [_roc_and_precision(rankings[n]) for n in ranked]
    calibration = _calibration(
        counts.calibration, _CLEAR * 2 * float(stddevs.calibration) if stddevs else 0
    )
    stated, true, rows = calibration.T
    has_mean = len(rankings) == 1 and labelled > least
    figures = {
        "auc": _mean(0.5 + counts.leads[ranked] / fewer[ranked]),
        "average_precision": _mean([_average_precision(*one[1:], bool(stddevs)) for one in curves]),
        "log_loss": max(float(counts.loss / labelled), 0) if labelled > least else None,
        "calibration_error": _mean(np.abs(stated - true), rows),
        "mean_probability": _mean([counts.stated / labelled]) if has_mean else None,
        "baseline_accuracy": float(shares.max()),
        "baseline_average_precision": _mean(shares[-len(rankings) :][ranked]),
        "baseline_log_loss": float(special.entr(shares / max(shares.sum(), 1e-9)).sum()),
    }
    drawn = {"calibration": calibration[:, :2].tolist()}
    if len(rankings) == len(curves) == 1:
        fpr, tpr, precision = curves[0]
        kept = np.unique(
            np.searchsorted(fpr + tpr, np.linspace(0, 2, _CURVE_POINTS)).clip(max=len(fpr) - 1)
        )
        drawn["roc"] = np.c_[fpr, tpr][kept].tolist()
        drawn["precision_recall"] = np.c_[tpr, precision][kept[1:]].tolist()
    return Quality(figures, {}, recall, shares.tolist(), drawn)


def _clear_rankings(histograms: np.ndarray, stddev: float) -> list[Ranking]:
    """Most bins are empty, and their noise would swamp the rest.

    Those beside a full one hold the tails, which matter most to a ranking.
    """
    is_full = histograms.sum(axis=1) > _CLEAR * math.sqrt(2) * stddev
    is_held = ndimage.binary_dilation(is_full, np.ones((1, 3)))
    return [
        Ranking(MIDDLES[held], *counts[:, held])
        for counts, held in zip(histograms, is_held, strict=True)
    ]


def _has_shape(ranking: Ranking, least: float) -> bool:
    return min(ranking.own.sum(), ranking.others.sum()) > least


def _mean(shares: Sequence[float] | np.ndarray, weights: np.ndarray | None = None) -> float | None:
    return float(np.clip(np.average(shares, weights=weights), 0, 1)) if len(shares) else None


def _roc_and_precision(ranking: Ranking) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The false and true positive rates, and the precision, as the threshold falls."""
    false, true = (
        np.maximum.accumulate(np.r_[0, counts[::-1].cumsum()]).clip(0, counts.sum())
        for counts in (ranking.others, ranking.own)
    )
    return false / false[-1], true / true[-1], true / np.maximum(true + false, 1e-9)


def _average_precision(tpr: np.ndarray, precision: np.ndarray, is_binned: bool) -> float:
    """A bin's rows are not really tied, so its precision is that halfway through it."""
    before = np.where(tpr[:-1] > 0, precision[:-1], precision[1:]) if is_binned else precision[1:]
    return float(np.diff(tpr) @ (before + precision[1:]) / 2)


def _calibration(cells: np.ndarray, least: float) -> np.ndarray:
    """For each range of probabilities: their mean, how often they came true, and their number."""
    rows = cells.sum(axis=(1, 2))
    held = rows > least
    upper, true = (part[held].sum(axis=1) / rows[held] for part in (cells[:, :, 1], cells[:, 1]))
    stated = CALIBRATION_EDGES[:-1][held] + np.diff(CALIBRATION_EDGES)[held] * upper.clip(0, 1)
    return np.c_[stated, true.clip(0, 1), rows[held]]
