import dataclasses

import numpy as np
import pytest

from jaxdp.data.dataset import Dataset, Groups, Split
from jaxdp.tasks.classification import CLASSIFICATION
from jaxdp.tasks.regression import Regression
from jaxdp.training import evaluation
from jaxdp.training.evaluation import NoisyEvaluation


def held_out(labels, users=None):
    split = Split(np.zeros((len(labels), 1)), np.asarray(labels))
    return Dataset(split, split, 2, held_out_users=users)


@pytest.fixture
def releases(monkeypatch):
    """Each sum that would get noise, in units of that noise."""
    seen = []

    def record(sums, stddev, _):
        seen.append(sums / stddev)
        return sums

    monkeypatch.setattr(evaluation, "add_normals", record)
    return seen


@pytest.mark.parametrize("scale", [None, (5.0, 2.0)], ids=["classes", "regression"])
@pytest.mark.parametrize("rows_of_the_user", [1, 40])
def test_all_that_one_user_adds_to_a_runs_metrics_is_within_one_gaussian_mechanism(
    releases, scale, rows_of_the_user
):
    random, worst = np.random.default_rng(0), 0
    for _ in range(60):
        count = 20 + rows_of_the_user
        labels = random.choice([-1e12, 0, 5, 1e12], count) if scale else np.zeros(count, int)
        fit = np.array(
            [
                random.integers(2, size=count),
                random.choice([0, 1, np.inf, np.nan], count),
                np.ones(count),
            ]
        )
        fit[:, 20:], labels[20:] = fit[:, [20]], labels[20]
        releases.clear()
        for rows in 20, count:
            noisy = NoisyEvaluation(3, 4, 0, held_out(labels[:rows], np.arange(rows).clip(max=20)))
            for step in 0, 1, 2, 3, None:
                noisy(fit[:, :rows], Regression(scale) if scale else CLASSIFICATION, step)
        worst = max(worst, np.linalg.norm(np.subtract(releases[5:], releases[:5])))
    assert worst == pytest.approx(1 / 3)


def test_noisy_metrics_centre_on_the_exact_ones_with_the_spread_that_they_state():
    random = np.random.default_rng(0)
    fit, labels = (
        np.array([random.random(500) < 0.8, random.random(500), np.ones(500)]),
        np.zeros(500, int),
    )
    found = np.array(
        [
            NoisyEvaluation(3, 4, seed, held_out(labels))(fit, CLASSIFICATION, None)
            for seed in range(200)
        ]
    )
    np.testing.assert_allclose(
        found[:, :2].mean(axis=0), CLASSIFICATION.score(fit, labels), atol=0.008
    )
    assert 0.6 < found[:, 0].std() / found[:, 2].mean() < 1.1


def test_a_row_whose_class_the_model_lacks_is_a_wrong_answer():
    assert CLASSIFICATION.score(np.array([[1, 0], [0.5, 0], [1, 0]]), np.array([1, -1])) == (
        0.5,
        0.5,
    )


@pytest.mark.parametrize("groups_of_the_user", [[0], [1, 1], [0, 1, 2, 2]])
def test_the_groups_results_fit_in_the_same_gaussian_mechanism(releases, groups_of_the_user):
    groups = np.r_[np.arange(21) % 3, groups_of_the_user]
    fit, logits = np.ones((3, len(groups))) * [[1], [np.inf], [1]], np.zeros((len(groups), 2))
    found = []
    for rows in 21, len(groups):
        dataset = held_out(np.zeros(rows, int), np.arange(rows).clip(max=21))
        dataset = dataclasses.replace(
            dataset, groups=Groups(("a", "b", "c"), groups[:rows], groups[:rows])
        )
        noisy = NoisyEvaluation(3, 4, 0, dataset, with_quality=True)
        for step in 0, 1, 2, 3, None:
            noisy(fit[:, :rows], CLASSIFICATION, step)
        noisy.quality(logits[:rows])
        for number, part in enumerate(noisy.of_groups()):
            own = np.flatnonzero(groups[:rows] == number)
            part(fit[:, own], CLASSIFICATION, None)
            part.quality(logits[own])
        found.append(np.concatenate([x.ravel() for x in releases]))
        releases.clear()
    moved = np.linalg.norm(found[1] - found[0])
    is_in_one_group = len(set(groups_of_the_user)) == 1
    # Rows with a probability of a half move no lead, and three other counts only in part.
    unused = 0.11 + 0.05 / 2 + 0.03 * 3 / 4 + 0.06 * (1 - (np.log(2) / (6 + np.log(2))) ** 2)
    most = np.sqrt(1 - unused * (1 + 0.2 / 0.7)) / 3
    assert moved == pytest.approx(most) if is_in_one_group else moved < most
