"""The trainer's private steps on short records, with each row padded by its own length or to the default of 128.

python experiments/benchmarks/short_rows.py --size=cpu
"""

import time
from collections.abc import Iterator
from unittest import mock

import jax
import numpy as np

from jaxdp.cli import experiment
from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.text import DEFAULT_LENGTH
from jaxdp.reports.tables import Row
from jaxdp.tasks.next_token import NEXT_TOKEN
from jaxdp.training import microbatches
from jaxdp.training.job import prepare
from jaxdp.training.settings import Settings
from jaxdp.training.trainer import start

# The model, and the steps that are timed.
RUNS = {"smoke": [("lstm", 1)], "cpu": [("gpt", 12), ("hf:distilbert/distilgpt2", 3)]}
RUNS["paper"] = [(model, 10 * steps) for model, steps in RUNS["cpu"]]
RECORDS, MEAN_LENGTH, SPREAD = 20_000, 35, 8


def records(vocabulary: int) -> Dataset:
    """Random tokens, in rows whose lengths are about normal."""
    random = np.random.default_rng(0)
    tokens = random.integers(vocabulary, size=(RECORDS, DEFAULT_LENGTH + 1), dtype=np.int32)
    is_real = np.arange(DEFAULT_LENGTH) < random.normal(MEAN_LENGTH - 0.5, SPREAD, (RECORDS, 1))
    split = Split(tokens[:, :-1], np.where(is_real, tokens[:, 1:], -1))
    return Dataset(split, split, vocabulary, task=NEXT_TOKEN)


def timed(model: str, padding: str) -> Iterator[tuple[float, int]]:
    """Each step's seconds and tokens. A step that compiles a new shape of piece is left out."""
    settings = Settings(model, noise_multiplier=1, batch_size=8 if experiment.is_smoke() else None)
    lengths_of = microbatches.lengths_of_rows if padding == "own length" else lambda *_: None
    with mock.patch.object(microbatches, "lengths_of_rows", lengths_of):
        step, state, batches, *_ = start(prepare(settings, records(258), seed=0))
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
