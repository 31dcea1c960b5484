"""Tries to beat the paper's score.

The best variant is chosen on the first data set, and reported on the rest.

python experiments/gnq/variants.py --size=cpu --data=MNIST_FOLDER,FASHION_MNIST_FOLDER
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import trials
from trials import Trial, spearman

import jaxdp
from common import experiment
from common.results import over_seeds
from common.tables import Row
from jaxdp import attacks

# At the last, GNQ is the squared gradient norm in all but scale.
RIDGES = (1e-2, 1e-4, 1.0, 1e6)
CHECKPOINTS = 12
COSTLY_CHECKPOINTS = slice(0, None, 6)  # for the forms that visit every parameter of every gradient
PAPERS = "run, sum"


def from_the_run(tracked: list[Any]) -> dict[str, Any]:
    first, path = tracked[0], np.asarray(tracked[0].trajectory)
    return {
        PAPERS: first.totals,
        "run, max": first.maxima,
        "run, log_sum": first.log_totals,
        "run, sum after the first tenth": path[:, path.shape[1] // 10 :].sum(axis=1),
        "run, last visit": path[:, -1],
        **{
            f"run, sum, ridge {ridge:g}": other.totals
            for ridge, other in zip(RIDGES[1:], tracked[1:], strict=False)
        },
        **{
            f"run, log_sum, ridge {r:g}": other.log_totals
            for r, other in zip(RIDGES[1:3], tracked[1:], strict=False)
        },
    }


def from_checkpoints(trial: Trial, checkpoints: list[Any], data: Any) -> dict[str, Any]:
    def total(points: list[Any], batch_size: int, form: str = "exact") -> Any:
        return jaxdp.score_checkpoints(
            trial.model.loss, points, data, batch_size=batch_size, form=form
        ).totals

    size, few = trial.size.batch_size, checkpoints[COSTLY_CHECKPOINTS]
    contexts = [size] if experiment.is_smoke() else [size // 10, size, 5 * size]
    forms = ["exact"] if experiment.is_smoke() else ["exact", "pseudo_inverse", "diagonal"]
    batches = jax.tree.map(lambda column: column.reshape(-1, size, *column.shape[1:]), data)
    return {
        **{
            f"{len(checkpoints)} checkpoints, batch {context}": total(checkpoints, context)
            for context in contexts
        },
        **{f"{len(few)} checkpoints, {form}": total(few, size, form) for form in forms},
        f"{len(few)} checkpoints, Adam's rescaling": sum(
            rescaled(trial.model.loss, p, batches) for p in few
        ),
    }


@jax.jit(static_argnums=0)
def rescaled(loss: Any, params: Any, batches: Any) -> jax.Array:
    """GNQ of gradients divided by the root of their second moment, as Adam would at these
    parameters.
    """
    means = jax.lax.map(lambda batch: jax.grad(loss)(params, batch), batches)
    roots = jax.tree.map(lambda mean: jnp.sqrt(jnp.square(mean).mean(axis=0)) + 1e-8, means)

    def score(batch: Any) -> jax.Array:
        return jaxdp.gnq(
            jax.tree.map(jnp.divide, jax.vmap(jax.grad(loss), (None, 0))(params, batch), roots)
        )

    return jax.lax.map(score, batches).ravel()


def run(source: str) -> Iterator[Row]:
    trial = Trial(source, "mlp", size := trials.SIZES[experiment.SIZE.value])
    success = attacks.lira_success(*trial.shadows(size.shadows))
    trackers = [
        jaxdp.track_gnq(ridge, size.pool, visits=size.epochs)
        for ridge in RIDGES[: 2 if experiment.is_smoke() else None]
    ]
    learner = dataclasses.replace(
        trial.learner, optimizer=lambda n: optax.chain(*trackers, trial.learner.optimizer(n))
    )
    for members, random in trial.seeds():
        trained = learner.train(members, random, CHECKPOINTS)
        scores = {
            name: values[members] for name, values in from_the_run(trained.opt_state[:-1]).items()
        }
        scores |= from_checkpoints(
            trial, trained.checkpoints, tuple(column[members] for column in learner.pool)
        )
        found = {name: spearman(values, success[members]) for name, values in scores.items()}
        for name, value in found.items():
            yield {
                "data": trial.name,
                "variant": name,
                "spearman_lira": value,
                "gain": value - found[PAPERS],
            }


def main() -> None:
    tables = [over_seeds(run(source), "data", "variant") for source in experiment.DATA.value]
    best = max(tables[0], key=lambda row: row["spearman_lira"]["mean"])["variant"]
    rows = [
        {**row, "chosen": "yes" if row["variant"] == best else None}
        for table in tables
        for row in table
    ]
    experiment.write("gnq_variants", rows, panels="data", labels=["variant"], bars="spearman_lira")


if __name__ == "__main__":
    experiment.start(main)
