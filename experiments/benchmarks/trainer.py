"""Compares the trainer's steps per second, with everything around the step, to the bare step's.

python experiments/benchmarks/trainer.py --size=cpu --data=MNIST_FOLDER
"""

import logging
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from common import experiment
from common.tables import Row
from jaxdp.data import load
from jaxdp.training import MicrobatchStep, Settings, fit, prepare, start

RUNS = {
    "smoke": [("linear", 4)],
    "cpu": [("cnn", 10), ("mlp", 40)],
    "paper": [("cnn", 40), ("mlp", 40)],
}
PAUSES = 40


def run(data: str, model: str, epochs: int) -> Row:
    """Pauses a real run now and then to time the bare step, so that drift hits both alike.

    The bare step gets exactly one batch's rows, without padding and already on the device.
    """
    job, bare = (
        prepare(Settings(model=model, epochs=epochs), load(data), seed=0) for _ in range(2)
    )
    # It would warn that the bare step leaves its own plan.
    logging.getLogger("jaxdp").setLevel(logging.ERROR)
    step, state, batches, *_ = start(bare)
    size = job.config.optimizer.batch_size
    batch = jax.device_put(
        (jax.tree.map(lambda rows: rows[:size], job.dataset.train), np.ones(size, bool))
    )
    if isinstance(step, MicrobatchStep):
        _, mask = next(iter(next(batches)))
        microbatches = round(size / len(mask))
        batch = [jax.tree.map(lambda rows: rows[: size // microbatches], batch)] * microbatches
    state, _ = jax.block_until_ready(step(state, *batch))
    stretch = max(1, job.steps // PAUSES)
    trainer_seconds, bare_seconds = [], []
    resumed = time.perf_counter()

    def pause(progress: Any) -> None:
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
        # Most stretches hold only sampling, reading and steps; the rest also compile, evaluate or
        # account.
        "loop_share": float(np.median(np.divide(bare_seconds, trainer_seconds))),
        "whole_run_share": float(np.sum(bare_seconds) / np.sum(trainer_seconds)),
    }


def main() -> None:
    rows = [
        run(data, model, epochs)
        for data in experiment.DATA.value
        for model, epochs in RUNS[experiment.SIZE.value]
    ]
    experiment.write("trainer", rows, panels="data", labels=["model"], bars="whole_run_share")


if __name__ == "__main__":
    experiment.start(main)
