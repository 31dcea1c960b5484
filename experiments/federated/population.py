"""What DP hides and what it does not: overfitting and membership fall with ε, and a population's
property stays.

python experiments/federated/population.py --size=cpu --data=MNIST_FOLDER
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jaxdp
from common import experiment
from common.learner import build_learner
from common.results import over_seeds
from common.tables import Row
from jaxdp import attacks
from jaxdp.data import Dataset, Split, load
from jaxdp.models import build as build_model
from jaxdp.training import Settings, fit_rows

SEEDS = {"smoke": 1, "cpu": 5, "paper": 20}
POPULATIONS = {"smoke": 2, "cpu": 10, "paper": 100}  # with the property, and as many without
POOL, USERS, ROWS_A_USER = 2000, 500, 4


def overfitting(data: Dataset) -> Iterator[Row]:
    pool = Split(*(column[:POOL] for column in data.train))
    model = build_model("mlp", pool.inputs.shape[1:], data.num_classes)
    count = len(pool.labels) // 2
    for epsilon in (None, 8, 3, 1)[: 1 if experiment.is_smoke() else None]:
        settings = Settings(
            model="mlp",
            mechanism="dpsgd" if epsilon else "none",
            epsilon=epsilon,
            epochs=1 if experiment.is_smoke() else 40,
        )
        learner = build_learner(model, settings, pool, count)
        for random in map(np.random.default_rng, range(SEEDS[experiment.SIZE.value])):
            members = random.permutation(len(pool.labels)) < count
            params = learner.train(members, random).params
            right = (
                np.asarray(model.logits(params, jax.device_put(pool.inputs))).argmax(axis=1)
                == pool.labels
            )
            scores = attacks.loss_threshold(fit_rows(model, params, pool, data.num_classes).loss)
            accuracies = {
                "train_accuracy": 100 * right[members].mean(),
                "test_accuracy": 100 * right[~members].mean(),
            }
            auc = attacks.roc(scores[members], scores[~members]).auc.value
            yield {"unit": "example", "epsilon": epsilon, **accuracies, "membership_auc": auc}


def property_inference(data: Dataset) -> Iterator[Row]:
    """The property: the first class is twice as common.

    The attacker sees one model, and has rows of its own.
    """
    model = build_model("linear", data.train.inputs.shape[1:], data.num_classes)
    count = POPULATIONS[experiment.SIZE.value]
    params, random = model.init(jax.random.key(0), data.train.inputs[:1]), np.random.default_rng(0)

    def trained(split: Split, has_property: bool, **protection: Any) -> np.ndarray:
        weights = 1 + has_property * (split.labels == 0)
        rows = random.choice(len(weights), USERS * ROWS_A_USER, p=weights / weights.sum())
        given = (
            Split(*(column[rows] for column in split)),
            np.arange(len(rows)) % USERS,
            optax.sgd(1.0),
        )
        found = jaxdp.federate(
            model.loss,
            params,
            *given,
            rounds=1,
            cohort_size=USERS,
            key=int(random.integers(2**62)),
            **protection,
        )
        return np.asarray(ravel_pytree(found.params)[0])

    own = [
        trained(data.held_out, has, protection="central", noise_multiplier=1e-3)
        for has in (True, False)
    ]
    truth = np.arange(2 * count) < count
    cases = [
        ("central", 1),
        ("central", 8),
        ("distributed", 1),
        ("local_user", 8),
        ("local_user", 1),
    ]
    for protection, epsilon in cases[: 1 if experiment.is_smoke() else None]:
        scores = attacks.infer_property(
            [trained(data.train, has, protection=protection, epsilon=epsilon) for has in truth],
            *own,
        )
        row = {
            "unit": "user",
            "protection": protection,
            "epsilon": epsilon,
            "populations": len(truth),
        }
        yield row | {
            "accuracy": float(np.mean((scores > 0) == truth)),
            "auc": attacks.roc(scores[truth], scores[~truth]).auc.value,
        }


def main() -> None:
    data = load(experiment.DATA.value[-1])
    rows = over_seeds(overfitting(data), "unit", "epsilon")
    experiment.write(
        "federated_overfitting", rows, panels="unit", labels=["epsilon"], bars="membership_auc"
    )
    rows = list(property_inference(data))
    experiment.write(
        "federated_property", rows, panels="unit", labels=["protection", "epsilon"], bars="auc"
    )


if __name__ == "__main__":
    experiment.start(main)
