"""Runs `jaxdp train --epsilon=3` with its defaults over several seeds, and reports the exact test
accuracy.

python experiments/accuracy.py --size=cpu --data=MNIST_FOLDER --model=cnn
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from absl import flags

from common import experiment
from common.tables import Row

SEEDS = {"smoke": 1, "cpu": 3, "paper": 5}

MODELS = flags.DEFINE_list("model", "linear", "One or more models.")


def run(size: str, data: str, model: str) -> Row:
    command = [
        sys.executable,
        "-m",
        "jaxdp",
        "train",
        f"--data={data}",
        f"--model={model}",
        "--epsilon=3",
        "--json",
    ]
    command += ["--epochs=1"] if size == "smoke" else []
    accuracies, seconds = [], []
    for seed in range(SEEDS[size]):
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            finished = subprocess.run(
                [*command, f"--seed={seed}", f"--out={folder}"], stdout=subprocess.PIPE, check=False
            )
            if finished.returncode:
                sys.exit(finished.returncode)
            exact = json.loads(Path(folder, "private/training.json").read_bytes())
        result = json.loads(finished.stdout)
        accuracies.append(100 * exact["test_accuracy"])
        seconds.append(round(time.perf_counter() - started))
    return {
        "data": Path(data).name,
        "model": model,
        **{
            name: result["privacy"][name]
            for name in ("epsilon", "delta", "neighbouring", "noise_multiplier", "steps")
        },
        "test_accuracy": float(np.mean(accuracies)),
        "by_seed": accuracies,
        "seconds": seconds,
    }


def main() -> None:
    for data in experiment.DATA.value:
        rows = [run(experiment.SIZE.value, data, model) for model in MODELS.value]
        experiment.write(
            f"accuracy_{Path(data).stem}",
            rows,
            panels="data",
            labels=["model"],
            bars="test_accuracy",
        )


if __name__ == "__main__":
    experiment.start(main)
