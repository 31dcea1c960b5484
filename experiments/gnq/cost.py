"""Wall time and memory: by the model's size, by the number of examples, and against shadow models.

python experiments/gnq/cost.py --size=cpu --data=FASHION_MNIST_FOLDER
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
import trials
from trials import Size, Trial

import jaxdp
from common import experiment
from common.learner import Learner
from common.results import over_seeds
from common.tables import Row

WIDTHS: dict[str, list[tuple[int, ...]]] = {
    "smoke": [(256,)],
    "cpu": [(32,), (256,), (1024,), (1024, 1024)],
    "paper": [(256,), (4096,), (4096,) * 4],
}
SHORT_EPOCHS = 3


def timed(trial: Trial, jobs: dict[str, Callable[..., Any]]) -> Iterator[dict[str, float]]:
    """Each seed's seconds for every `job(members, random)`.

    The jobs take turns, after compiling.
    """
    for job in jobs.values():
        job(*next(trial.seeds()))
    for members, random in trial.seeds():
        seconds = {}
        for name, job in jobs.items():
            started = time.perf_counter()
            jax.block_until_ready(job(members, random))
            seconds[name] = time.perf_counter() - started
        yield seconds


def step_mib(learner: Learner) -> float:
    """The step's parameters, optimizer state, batch, results and temporary buffers."""
    optimizer = learner.optimizer(1)
    params = learner.init(jax.random.key(0))
    ids = np.arange(learner.batch_size)
    step: Any = jaxdp.make_step(learner.loss, optimizer, ids_of=lambda _: ids)
    batch = jax.tree.map(lambda column: column[ids], learner.pool)
    memory = (
        step.lower((params, optimizer.init(params)), batch, ids >= 0).compile().memory_analysis()
    )
    return (
        float(
            memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        )
        / 2**20
    )


def by_model(source: str, size: Size, widths: tuple[int, ...]) -> Iterator[Row]:
    trial = Trial(source, "mlp", size._replace(epochs=SHORT_EPOCHS), widths=widths)
    scorer = trial.scorer()
    # Shuffled batches give DP-SGD the same rows a step as the others, with no padding.
    private = trial.learner_for(
        noise_multiplier=1,
        sampling="shuffle",
        batch_size=size.batch_size,
        epochs=SHORT_EPOCHS,
        learning_rate=0.5,
    )
    learners = {"plain": trial.learner, "GNQ": scorer.tracking, "DP-SGD": private}
    memory = {name: step_mib(learner) for name, learner in learners.items()}
    jobs: dict[str, Callable[..., Any]] = {
        name: learner.train for name, learner in learners.items()
    }
    jobs["defence"] = lambda members, random: scorer.defend(members, random)
    memory["defence"] = max(memory["GNQ"], memory["plain"])
    parameters = optax.tree.size(trial.learner.init(jax.random.key(0)))
    for seconds in timed(trial, jobs):
        for name, value in seconds.items():
            row = {"case": f"{parameters:,} parameters", "job": name, "step_mib": memory[name]}
            yield row | {"seconds": value, "ratio": value / seconds["plain"]}


def by_examples(source: str, size: Size) -> Iterator[Row]:
    def jobs_for(members: int) -> dict[str, Callable[..., Any]]:
        trial = Trial(source, "mlp", size._replace(pool=members, epochs=SHORT_EPOCHS))
        learner, everyone = trial.scorer().tracking, np.ones(members, bool)
        points = [learner.init(jax.random.key(0))]
        score = functools.partial(
            jaxdp.score_checkpoints, learner.loss, points, learner.pool, batch_size=size.batch_size
        )
        return {
            f"run, {members:,}": lambda _, random: learner.train(everyone, random),
            f"checkpoint, {members:,}": lambda *_: score(),
        }

    small, large = jobs_for(size.pool // 2), jobs_for(5 * size.pool)
    for seconds in timed(Trial(source, "mlp", size), small | large):
        for fewer, more in zip(small, large, strict=True):
            ratio = seconds[more] / seconds[fewer]
            yield {
                "case": "ten times the examples",
                "job": more,
                "seconds": seconds[more],
                "ratio": ratio,
            }


def against_shadows(source: str, size: Size) -> Iterator[Row]:
    trial = Trial(source, "mlp", size)
    trial.shadows(2)
    # Each seed times an eighth of the shadows, so that the machine's drift hits both sides alike.
    part = 2 * max(size.shadows // 16, 1)
    for seconds in timed(
        trial, {"GNQ": trial.scorer().tracking.train, "shadows": lambda *_: trial.shadows(part)}
    ):
        ratio = seconds["shadows"] * size.shadows / part / seconds["GNQ"]
        case = f"{size.shadows} shadows over one run with GNQ"
        yield {
            "case": case,
            "job": f"scaled from {part} a seed",
            "seconds": ratio * seconds["GNQ"],
            "ratio": ratio,
        }


def main() -> None:
    source, size = experiment.DATA.value[-1], trials.SIZES[experiment.SIZE.value]
    rows = [
        row for widths in WIDTHS[experiment.SIZE.value] for row in by_model(source, size, widths)
    ]
    rows += [
        *by_examples(source, size._replace(pool=min(size.pool, 10_000))),
        *against_shadows(source, size),
    ]
    experiment.write(
        "gnq_cost",
        over_seeds(rows, "case", "job", "step_mib"),
        panels="case",
        labels=["job"],
        bars="ratio",
    )


if __name__ == "__main__":
    experiment.start(main)
