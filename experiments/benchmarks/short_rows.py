"""The trainer's private steps on short records, with each row padded by its own length or to the
default of 128.

python experiments/benchmarks/short_rows.py --size=cpu
"""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from common import experiment
from common.tables import Row
from jaxdp.data import Dataset, Split
from jaxdp.tasks import NextToken
from jaxdp.training import Settings, prepare, start

# The model, and the steps that are timed.
RUNS = {"smoke": [("lstm", 1)], "cpu": [("gpt", 12), ("hf:distilbert/distilgpt2", 3)]}
RUNS["paper"] = [(model, 10 * steps) for model, steps in RUNS["cpu"]]
RECORDS, MEAN_LENGTH, SPREAD, DEFAULT_LENGTH = 20_000, 35, 8, 128


class UnknownModule(NamedTuple):
    """Hides that a model is causal. The trainer then cuts no padding, as for a user's own model."""

    init: Any
    apply: Any


def records(vocabulary: int) -> Dataset:
    """Random tokens, in rows whose lengths are about normal."""
    random = np.random.default_rng(0)
    tokens = random.integers(vocabulary, size=(RECORDS, DEFAULT_LENGTH + 1), dtype=np.int32)
    is_real = np.arange(DEFAULT_LENGTH) < random.normal(MEAN_LENGTH - 0.5, SPREAD, (RECORDS, 1))
    split = Split(tokens[:, :-1], np.where(is_real, tokens[:, 1:], -1))
    return Dataset(split, split, vocabulary, task=NextToken())


def timed(model: str, padding: str) -> Iterator[tuple[float, int]]:
    """Each step's seconds and tokens.

    A step that compiles a new shape of microbatch is left out.
    """
    settings = Settings(
        model=model, noise_multiplier=1, batch_size=8 if experiment.is_smoke() else None
    )
    job = prepare(settings, records(258), seed=0)
    if padding == "default length":
        module: Any = UnknownModule(job.model.module.init, job.model.module.apply)
        job = dataclasses.replace(job, model=dataclasses.replace(job.model, module=module))
    step, state, batches, *_ = start(job)
    compiled: set[tuple[bool, tuple[int, ...]]] = set()
    for batch in map(list, batches):
        shapes = [array.shape for array in jax.tree.leaves(batch) if array.ndim == 2][::2]
        if not (used := {(place == 0, shape) for place, shape in enumerate(shapes)}) <= compiled:
            state, _ = jax.block_until_ready(step(state, *batch))
            compiled |= used
            continue
        started = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, *batch))
        yield time.perf_counter() - started, sum(rows * length for rows, length in shapes)


def run(model: str, steps: int) -> list[Row]:
    """The two ways take turns, so that the machine's drift hits both alike."""
    ways = {padding: timed(model, padding) for padding in ("default length", "own length")}
    means = np.mean([[next(way) for way in ways.values()] for _ in range(steps)], axis=0).tolist()
    return [
        {"model": model, "padded_to": padding, "seconds_a_step": seconds, "tokens_a_step": tokens}
        | {"speed_up": means[0][0] / seconds}
        for padding, (seconds, tokens) in zip(ways, means, strict=True)
    ]


def main() -> None:
    rows = [row for case in RUNS[experiment.SIZE.value] for row in run(*case)]
    experiment.write("short_rows", rows, panels="model", labels=["padded_to"], bars="speed_up")


if __name__ == "__main__":
    experiment.start(main)
