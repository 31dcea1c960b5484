"""A classifier's figures agree with scikit-learn's, and its probabilities can be corrected."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from jaxdp.plan.statistics import Noise
from jaxdp.tasks.classification import Classification
from jaxdp.tasks.counts import Counts, bounded_counts, exact_counts, sensitivities
from jaxdp.tasks.quality import noisy_quality, quality
from jaxdp.tasks.regression import Regression
from jaxdp.training.evaluation import shares_of_units
from jaxdp.training.recalibration import fit_correction


def true_logits(num_classes, rows=20_000, rarity=2):
    """With labels that are drawn from them."""
    random = np.random.default_rng(num_classes)
    logits = random.normal(size=(rows, num_classes))
    logits[:, 0] += rarity
    return logits, (logits + random.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize("num_classes", [2, 4])
def test_the_exact_figures_are_scikit_learns(num_classes):
    logits, labels = true_logits(num_classes, 2000)
    logits = logits.round(1) if num_classes == 2 else logits  # with ties
    found, chances = quality(*exact_counts(logits, labels)), special.softmax(logits, axis=1)
    truth, scores = np.eye(num_classes)[labels], chances
    if num_classes == 2:
        truth, scores = labels, logits[:, 1] - logits[:, 0]
    shares = np.bincount(labels) / 2000
    expected = {
        "auc": metrics.roc_auc_score(truth, scores),
        "average_precision": metrics.average_precision_score(truth, scores),
        "log_loss": metrics.log_loss(labels, chances),
        "baseline_accuracy": shares.max(),
        "baseline_log_loss": metrics.log_loss(labels, np.tile(shares, (2000, 1))),
    }
    assert {name: found.figures[name] for name in expected} == pytest.approx(expected)
    assert found.recall == pytest.approx(
        metrics.recall_score(labels, logits.argmax(1), average=None)
    )
    assert found.figures["calibration_error"] < 0.04
    assert quality(*exact_counts(3 * logits, labels)).figures["calibration_error"] > 0.04


def test_a_class_with_no_rows_has_no_figures():
    found = quality(*exact_counts(np.zeros((5, 2)), np.array([0, 0, 0, 0, -1])))
    assert (found.figures["auc"], found.recall, found.shares) == (None, [1, None], [0.8, 0])


def with_noise(logits, labels, random):
    counts, histograms = bounded_counts(logits, labels, np.ones(len(labels)))
    stddevs = 4 * np.array(sensitivities(logits.shape[1]))
    *noisy, histograms = map(random.normal, [*counts, histograms], stddevs)
    return noisy_quality(Counts(*noisy), histograms, stddevs)


@pytest.mark.parametrize(
    ("num_classes", "scale", "rarity"),
    [(2, 1, 1), (2, 1, 3), (2, 0.01, 0), (2, 0.1, 4), (4, 1, 1), (26, 2, 0)],
    ids=["usual", "rare", "close together", "rare and unsure", "four", "many"],
)
def test_the_noisy_figures_are_within_their_stated_noise(num_classes, scale, rarity):
    logits, labels = true_logits(num_classes, 4000, rarity)
    logits, random = scale * logits + 0.1 * np.arange(num_classes), np.random.default_rng(0)
    exact = quality(*exact_counts(logits, labels)).figures
    found = [with_noise(logits, labels, random) for _ in range(8)]
    for name in exact:
        errors = [
            abs(one.figures[name] - exact[name]) / one.noise[name]
            for one in found
            if one.figures[name] is not None
        ]
        assert not errors or np.mean(errors) < 2, name
        if name in ("auc", "log_loss", "baseline_accuracy") and rarity < 4:
            assert len(errors) == 8
            assert np.mean(errors) > 0.2, name


def test_counts_that_are_only_noise_give_no_figures_and_no_error():
    found = with_noise(np.zeros((1, 2)), np.array([1]), np.random.default_rng(0))
    assert [found.figures["auc"], found.figures["log_loss"], *found.recall] == [None] * 4


@pytest.mark.parametrize("num_classes", [2, 3, 5])
def test_a_user_moves_each_count_by_at_most_its_sensitivity(num_classes):
    random, moves = np.random.default_rng(0), []
    for _ in range(300):
        own, others = random.integers(1, 3), random.integers(1, 12)
        logits = random.choice([1, 30]) * random.normal(size=(own + others, num_classes))
        labels = random.integers(-1, num_classes, own + others)
        weights = np.r_[np.full(own, 1 / own), np.ones(others)]
        both = [bounded_counts(logits[n:], labels[n:], weights[n:]) for n in (0, own)]
        arrays = ([*counts, histograms] for counts, histograms in both)
        moves.append([np.linalg.norm(a - b) for a, b in zip(*arrays, strict=True)])
    used = np.max(moves, axis=0) / sensitivities(num_classes)
    assert 0.4 < used.min() <= used.max() < 1 + 1e-9


@pytest.mark.parametrize("num_classes", [2, 4])
def test_a_user_moves_the_corrections_counts_by_at_most_their_sensitivity(num_classes):
    class Listening(Noise):
        def add(self, values, parts):
            released.append(values / np.sqrt(parts))
            return values

    logits, labels = true_logits(num_classes, 50)
    logits[:5], labels[:5] = (
        np.array([np.nan, np.inf, -1e38, 9, 9])[:, None] * np.arange(1, num_classes + 1),
        1,
    )
    users, released = np.maximum(np.arange(50), 4), []
    for rows in slice(None), slice(5, None):
        weights = shares_of_units(users[rows], len(labels[rows]))
        fit_correction(logits[rows], labels[rows], weights, Listening(1, None))
    assert 0 < np.linalg.norm(np.subtract(*released)) <= 1


@pytest.mark.parametrize(("num_classes", "shift"), [(2, -2.0), (2, 1.0), (5, 0.0)])
def test_the_correction_undoes_a_known_distortion(num_classes, shift):
    logits, labels = true_logits(num_classes)
    stated = 3 * logits
    stated[:, -1] += shift
    found = fit_correction(stated, labels, np.ones(len(labels)), Noise(5, np.random.default_rng(0)))
    assert found == pytest.approx((1 / 3, -shift / 3), abs=0.08, rel=0.1)
    corrected = Classification(correction=found).outputs(jnp.asarray(stated))
    errors = special.softmax(corrected, axis=1) - special.softmax(logits, axis=1)
    assert np.abs(errors).mean() < 0.01


def test_r_squared_has_a_wide_margin_where_the_labels_scale_is_far_too_wide():
    labels = 1e6 + 10 * np.random.default_rng(0).normal(size=1000)
    task = Regression((1e6, 5000.0))
    tally = np.stack([np.zeros(1000), np.square(labels - 1e6), np.ones(1000)])  # of a constant
    found = task.noisy_score(
        tally, labels, 1, lambda *columns: ([x.mean() for x in columns], 0.003)
    )
    assert found.score < 2 * found.stddev
