"""The defence against random dropping and tuned DP-SGD, under LiRA.

python experiments/gnq/defence.py --size=cpu --data=FASHION_MNIST_FOLDER
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import trials
from trials import Shadows, Trial, attack_columns

from common import experiment
from common.learner import Trained
from common.results import over_seeds
from common.tables import Row
from jaxdp import attacks
from jaxdp.data import Dataset, Split
from jaxdp.training import Settings, prepare

FRACTIONS = (0.1, 0.3)
EPSILONS = (3.0, 8.0)
PRIVATE_GRID = {"epochs": (15, 45, 90), "learning_rate": (0.5, 1.0, 2.0, 4.0, 8.0)}


def describe(
    trial: Trial, method: str, trained: Trained, kept: np.ndarray, members: np.ndarray
) -> dict[str, Any]:
    correct, labels = trial.fit(trained, trial.test).correct, trial.pool.labels
    by_class = np.bincount(trial.test.labels, correct) / np.bincount(trial.test.labels)
    dropped = 1 - np.bincount(labels, kept) / np.bincount(labels, members)
    classes = [
        {"class": c, "test_accuracy": 100 * by_class[c], "dropped_share": dropped[c]}
        for c in range(len(by_class))
    ]
    accuracy = {"test_accuracy": 100 * correct.mean(), "worst_class_accuracy": 100 * by_class.min()}
    return {"data": trial.name, "method": method, **accuracy, "classes": classes}


def dropping(trial: Trial) -> Iterator[dict[str, Any]]:
    scorer = trial.scorer()

    def observe(members: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
        first = scorer.tracking.train(members, random)
        later = [
            trial.drop(members, scorer.scores(first), random, fraction)[0] for fraction in FRACTIONS
        ]
        return [trial.fit(trained).log_odds for trained in (first, *later)]

    statistics, offered = trial.observe_shadows(trial.size.shadows // 2, observe)
    plain, *aware = ((stage, offered) for stage in statistics.swapaxes(0, 1))
    for members, random in trial.seeds():
        first = scorer.tracking.train(members, random)
        scores, before = scorer.scores(first), attacks.lira(trial.fit(first).log_odds, *plain)
        models: dict[str, tuple[Trained, np.ndarray, Shadows | None]] = {
            "none": (first, members, None)
        }
        for fraction, shadows in zip(FRACTIONS, aware, strict=True):
            models[f"GNQ {fraction:.0%}"] = *trial.drop(members, scores, random, fraction), shadows
            models[f"random {fraction:.0%}"] = (
                *trial.drop(members, random.random(len(members)), random, fraction),
                None,
            )
        models["GNQ 30%, balanced"] = *trial.drop(members, scores, random, 0.3, balance=True), None
        models["GNQ 30%, 3 rounds"] = *scorer.defend(members, random, 0.3, rounds=3), None
        for method, (trained, kept, informed) in models.items():
            odds = trial.fit(trained).log_odds
            row, after = describe(trial, method, trained, kept, members), attacks.lira(odds, *plain)
            row |= attack_columns("all", after, members, ~members) | attack_columns(
                "kept", after, kept, ~members
            )
            if method != "none":
                row |= attack_columns("dropped", after, members & ~kept, ~members)
                # The onion effect is whatever the same examples' risk has risen by since the first
                # model.
                row |= attack_columns("kept_before", before, kept, ~members)
            if informed:
                row |= attack_columns("kept_aware", attacks.lira(odds, *informed), kept, ~members)
            yield row


def private(trial: Trial, epsilon: float) -> Iterator[dict[str, Any]]:
    """DP-SGD at the settings that do best on validation rows, against shadows trained the same
    way.
    """
    count, random = trial.size.pool // 2, np.random.default_rng(3)
    grid: list[dict[str, Any]]
    grid = [
        dict(zip(PRIVATE_GRID, values, strict=True))
        for values in itertools.product(*PRIVATE_GRID.values())
    ]
    grid = [
        {"epsilon": epsilon, "batch_size": count // 4} | point
        for point in grid[: 1 if experiment.is_smoke() else None]
    ]
    learners = [trial.learner_for(**point) for point in grid]
    members = random.permutation(2 * count) < count
    best = np.argmax(
        [trial.fit(one.train(members, random), trial.validation).correct.mean() for one in learners]
    )
    half = Split(*(column[members] for column in trial.pool))
    plan = prepare(
        Settings(model="mlp", **grid[best]), Dataset(half, trial.test, trial.num_classes)
    ).plan
    guarantee = plan and plan.guarantee_after(plan.steps)
    note = f"{grid[best]['epochs']} epochs at rate {grid[best]['learning_rate']}. {guarantee}"
    shadows = trial.shadows(trial.size.shadows // 2, learners[best])
    for members, random in trial.seeds():
        trained = learners[best].train(members, random)
        found = attacks.lira(trial.fit(trained).log_odds, *shadows)
        row = describe(trial, f"DP-SGD, ε = {epsilon:g}", trained, members, members) | {
            "note": note
        }
        yield (
            row
            | attack_columns("all", found, members, ~members)
            | attack_columns("kept", found, members, ~members)
        )


def main() -> None:
    trial = Trial(experiment.DATA.value[-1], "mlp", trials.SIZES[experiment.SIZE.value])
    rows = list(dropping(trial))
    rows += [
        row
        for epsilon in EPSILONS[: 1 if experiment.is_smoke() else None]
        for row in private(trial, epsilon)
    ]
    classes: list[Row] = [
        {"method": row["method"]} | entry for row in rows for entry in row.pop("classes")
    ]
    merged = over_seeds(rows, "data", "method", "note")
    experiment.write(
        "gnq_defence",
        merged,
        panels="data",
        labels=["method"],
        bars="test_accuracy",
        against="auc_kept",
    )
    classes = [
        row for row in classes if row["method"].startswith(("none", "GNQ 30%", "DP-SGD, ε = 8"))
    ]
    experiment.write(
        "gnq_classes",
        over_seeds(classes, "method", "class"),
        panels="method",
        labels=["class"],
        bars="test_accuracy",
    )


if __name__ == "__main__":
    experiment.start(main)
