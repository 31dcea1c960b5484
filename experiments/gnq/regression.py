"""GNQ on linear regression, against its closed form. The data is synthetic.

python experiments/gnq/regression.py --size=cpu
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import trials

import jaxdp
from common import experiment
from common.results import over_seeds
from common.tables import Row

RIDGE, STEPS = 1e-2, 20
SHAPES = {
    "smoke": [(30, 3)],
    "cpu": [(200, 2), (200, 50), (100, 100), (50, 200)],
    "paper": [(2000, 20), (500, 2000)],
}


def loss(weights: jax.Array, example: Any) -> jax.Array:
    return (example[0] @ weights - example[1]) ** 2 / 2


def closed_form(x: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """rⱼ²·xⱼᵀ (Σ_{k≠j} rₖ²·xₖxₖᵀ + λI)⁻¹ xⱼ, in float64."""
    rows = residuals[:, None] * x
    total = rows.T @ rows + RIDGE * np.eye(x.shape[1])
    return np.array([row @ np.linalg.solve(total - np.outer(row, row), row) for row in rows])


def run(count: int, features: int, seeds: int) -> Iterator[Row]:
    tracker = jaxdp.track_gnq(RIDGE, count, visits=STEPS)
    optimizer = optax.chain(tracker, jaxdp.mean_over_examples(), optax.sgd(0.05))
    step = jaxdp.make_step(loss, optimizer, ids_of=lambda _: jnp.arange(count))
    for random in map(np.random.default_rng, range(seeds)):
        x = random.normal(size=(count, features)).astype(np.float32)
        x[0] *= 3  # far from the other inputs, and off their line
        y = (x @ random.normal(size=features) / features**0.5 + random.normal(size=count)).astype(
            np.float32
        )
        y[0] += 10
        state, expected = (jnp.zeros(features), optimizer.init(jnp.zeros(features))), []
        for _ in range(STEPS):
            expected.append(closed_form(x, x @ np.asarray(state[0], np.float64) - y))
            state, _ = step(state, (x, y), np.ones(count, bool))
        found, truth = jaxdp.tracked_gnq(state), np.sum(expected, axis=0)
        yield {
            "model": "linear regression",
            "examples": count,
            "features": features,
            "worst_error_of_totals": np.abs(found.totals / truth - 1).max(),
            "median_error_of_steps": np.median(np.abs(found.trajectory.T / np.array(expected) - 1)),
            "limited_share": found.limited.sum() / found.totals.sum(),
            "outlier_rank": (found.totals >= found.totals[0]).sum(),
        }


def main() -> None:
    rows = (
        row
        for shape in SHAPES[experiment.SIZE.value]
        for row in run(*shape, trials.SIZES[experiment.SIZE.value].seeds)
    )
    merged = over_seeds(rows, "model", "examples", "features")
    experiment.write(
        "gnq_regression",
        merged,
        panels="model",
        labels=["examples", "features"],
        bars="worst_error_of_totals",
    )


if __name__ == "__main__":
    experiment.start(main)
