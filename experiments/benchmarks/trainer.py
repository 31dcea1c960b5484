"""Compares the trainer's steps per second, with everything around the step, to the bare step's.

python experiments/benchmarks/trainer.py --size=cpu --data=MNIST_FOLDER
"""

import logging
import time
from pathlib import Path

import jax
import numpy as np

from jaxdp.cli import experiment
from jaxdp.data.load import load
from jaxdp.reports.tables import Row
from jaxdp.training.job import prepare
from jaxdp.training.microbatches import usual_size
from jaxdp.training.outcome import Progress
from jaxdp.training.settings import Settings
from jaxdp.training.trainer import fit, start

RUNS = {"smoke": [("linear", 4)], "cpu": [("cnn", 10), ("mlp", 40)], "paper": [("cnn", 40), ("mlp", 40)]}
PAUSES = 40


def run(data: str, model: str, epochs: int) -> Row:
    """Pauses a real run now and then to time the bare step, so that drift hits both alike.

    The bare step gets exactly one batch's rows, without padding and already on the device.
    """
    job, bare = (prepare(Settings(model=model, epochs=epochs), load(data), seed=0) for _ in range(2))
    logging.getLogger("jaxdp.plan").setLevel(logging.ERROR)  # it would warn that the bare step leaves its own plan
    step, state, *_ = start(bare)
    size = job.batch_size
    batch = jax.device_put((jax.tree.map(lambda rows: rows[:size], job.dataset.train), np.ones(size, bool)))
    if piece := usual_size(job.settings, job.dataset.train.inputs.shape[1:]):
        pieces = round(size / piece)
        batch = [jax.tree.map(lambda rows: rows[: size // pieces], batch)] * pieces
    state, _ = jax.block_until_ready(step(state, *batch))
    stretch = max(1, job.steps // PAUSES)
    trainer_seconds, bare_seconds = [], []
    resumed = time.perf_counter()

    def pause(progress: Progress) -> None:
        nonlocal state, resumed
        if progress.step % stretch == 0:
            jax.block_until_ready(jax.live_arrays())
            paused = time.perf_counter()
            for _ in range(stretch):
                state, _ = step(state, *batch)
            jax.block_until_ready(state)
            trainer_seconds.append(paused - resumed)
            resumed = time.perf_counter()
            bare_seconds.append(resumed - paused)

    fit(job, pause)
    return {
        "data": Path(data).name,
        "model": model,
        "steps": job.steps,
        "bare_steps_per_s": stretch / float(np.mean(bare_seconds)),
        # Most stretches hold only sampling, reading and steps; the rest also compile, evaluate or account.
        "loop_share": float(np.median(np.divide(bare_seconds, trainer_seconds))),
        "whole_run_share": float(np.sum(bare_seconds) / np.sum(trainer_seconds)),
    }


def main() -> None:
    rows = [run(data, model, epochs) for data in experiment.DATA.value for model, epochs in RUNS[experiment.SIZE.value]]
    experiment.write("trainer", rows, panels="data", labels=["model"], bars="whole_run_share")


if __name__ == "__main__":
    experiment.start(main)
