"""The trainer's step time and host memory on a folder of .npy files, and on one with ten times the
examples.

python experiments/benchmarks/streaming.py --size=cpu
"""

import itertools
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

from common import experiment
from common.results import over_seeds
from common.tables import Row
from jaxdp.data import load
from jaxdp.training import Settings, prepare, start

# Examples, steps, turns.
SIZES = {"smoke": (500, 5, 1), "cpu": (200_000, 1000, 3), "paper": (2_000_000, 5000, 5)}
WIDTH, BATCH_SIZE, _BLOCK = 784, 256, 10_000


def write_data(folder: Path, examples: int) -> None:
    random = np.random.default_rng(0)
    for split, count in ("train", examples), ("test", 100):
        inputs = np.lib.format.open_memmap(
            folder / f"x_{split}.npy", "w+", np.uint8, (count, WIDTH)
        )
        for first in range(0, count, _BLOCK):
            inputs[first : first + _BLOCK] = random.integers(
                256, size=(min(_BLOCK, count - first), WIDTH), dtype="u1"
            )
        inputs.flush()
        np.save(folder / f"y_{split}.npy", random.integers(10, size=count))


def own_mib() -> float:
    """On Linux.

    It leaves out the file's cached pages, which the system takes back when it needs them.
    """
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def train(folder: str, steps: int, seed: int) -> Row:
    data = load(folder)
    epochs = steps * BATCH_SIZE / len(data.train.labels)
    step, state, batches = start(
        prepare(
            Settings(model="mlp", noise_multiplier=1, batch_size=BATCH_SIZE, epochs=epochs),
            data,
            seed,
        )
    )[:3]
    clock, memory = [], []
    for batch in batches:
        state, _ = jax.block_until_ready(step(state, *batch))
        clock.append(time.perf_counter())
        memory.append(own_mib())
    return {
        "examples": len(data.train.labels),
        "data_mib": len(data.train.labels) * WIDTH / 2**20,
        "median_step_ms": 1e3 * np.median(np.diff(clock)),
        "most_host_mib": max(memory),
    }


def run(scratch: Path) -> Iterator[Row]:
    """Each run has a process of its own, and the sizes take turns."""
    examples, steps, turns = SIZES[experiment.SIZE.value]
    folders = [scratch / str(count) for count in (examples, 10 * examples)]
    for folder in folders:
        folder.mkdir()
        write_data(folder, int(folder.name))
    for seed, folder in itertools.product(range(turns), folders):
        if experiment.is_smoke():
            yield train(str(folder), steps, seed)
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            yield process.submit(train, str(folder), steps, seed).result()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = over_seeds(
            ({"model": "mlp", **row} for row in run(Path(scratch))), "model", "examples", "data_mib"
        )
    experiment.write("streaming", rows, panels="model", labels=["examples"], bars="median_step_ms")


if __name__ == "__main__":
    experiment.start(main)
