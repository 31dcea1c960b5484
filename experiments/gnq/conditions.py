"""GNQ and the defence where the paper did not look: other optimizers, uneven batches and classes,
augmentation.

python experiments/gnq/conditions.py --size=cpu --data=FASHION_MNIST_FOLDER
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import optax
import trials
from trials import Trial, spearman

import jaxdp
from common import experiment
from common.results import over_seeds
from common.tables import Row
from jaxdp import attacks
from jaxdp.training import cooldown, image_augmentation

CONDITIONS = ("SGD", "Adam", "RMSprop", "non-IID batches", "skewed classes", "augmentation")
FRACTION, SKEW, RARE_CLASSES = 0.1, 20, 3


def prepare(condition: str) -> Trial:
    size = trials.SIZES[experiment.SIZE.value]
    trial = Trial(experiment.DATA.value[-1], "mlp", size, skew=SKEW if "skewed" in condition else 1)

    def adaptive(optimizer: Any) -> dict[str, Any]:
        return {
            "optimizer": lambda steps: optax.chain(
                jaxdp.mean_over_examples(), optimizer(cooldown(1e-3, steps))
            )
        }

    def in_shards(random: np.random.Generator, rows: np.ndarray) -> np.ndarray:
        """Each batch is four shards, of one class each."""
        by_class = rows[np.lexsort((random.random(len(rows)), trial.pool.labels[rows]))]
        shards = np.array_split(by_class, 4 * len(rows) // size.batch_size)
        return np.concatenate([shards[index] for index in random.permutation(len(shards))])

    changes: dict[str, dict[str, Any]] = {
        "Adam": adaptive(optax.adam),
        "RMSprop": adaptive(optax.rmsprop),
        "non-IID batches": {"order": in_shards},
        "augmentation": {"augment": image_augmentation("shift,flip")},
    }
    for name, change in changes.items():
        trial.learner = (
            dataclasses.replace(trial.learner, **change) if name in condition else trial.learner
        )
    return trial


def run(condition: str) -> Iterator[Row]:
    trial = prepare(condition)
    shadows, scorer = trial.shadows(trial.size.shadows // 2), trial.scorer()
    success = attacks.lira_success(*shadows)
    rare = trial.test.labels > trial.test.labels.max() - RARE_CLASSES
    for members, random in trial.seeds():
        first = scorer.tracking.train(members, random)
        scores = {
            "GNQ": scorer.scores(first),
            "GNQ log_sum": np.asarray(jaxdp.tracked_gnq(first.opt_state).log_totals),
        }
        row: dict[str, Any] = {"data": trial.name, "condition": condition}
        for name, values in (scores | trial.rival_scores(first)).items():
            row[f"spearman_{name.lower().replace(' ', '_')}"] = spearman(
                values[members], success[members]
            )
        models = {
            "before": (first, members),
            "after": trial.drop(members, scores["GNQ"], random, FRACTION),
        }
        if "skewed" in condition:
            models["balanced"] = trial.drop(members, scores["GNQ"], random, FRACTION, balance=True)
        for stage, (trained, kept) in models.items():
            correct = trial.fit(trained, trial.test).correct
            lira = attacks.lira(trial.fit(trained).log_odds, *shadows)
            row |= {f"accuracy_{stage}": 100 * correct.mean()} | trials.attack_columns(
                stage, lira, kept, ~members
            )
            row |= (
                {f"rare_accuracy_{stage}": 100 * correct[rare].mean()}
                if "skewed" in condition
                else {}
            )
        yield row


def main() -> None:
    conditions = [" and ".join(CONDITIONS[2:])] if experiment.is_smoke() else CONDITIONS
    rows = over_seeds(
        (row for condition in conditions for row in run(condition)), "data", "condition"
    )
    experiment.write(
        "gnq_conditions", rows, panels="data", labels=["condition"], bars="spearman_gnq"
    )


if __name__ == "__main__":
    experiment.start(main)
