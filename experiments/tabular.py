"""`jaxdp train` on tables, with every fact charged: rates around the default on validation rows,
then the default.

python experiments/tabular.py --size=cpu --data=ADULT_FOLDER
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import datasets

from common import experiment
from common.command import train
from common.results import over_seeds
from common.tables import Row

SEEDS = {"smoke": 1, "cpu": 3, "paper": 20}
VALIDATION = ("--validation_size=6500", "--seed=100")


def bundled(folder: str, name: str, **options: bool) -> str:
    """One of scikit-learn's small tables, as a file."""
    path = Path(folder, f"{name}.csv")
    np.savetxt(
        path, np.c_[getattr(datasets, f"load_{name}")(return_X_y=True, **options)], "%.6f", ","
    )
    return str(path)


def measure(data: str, epsilon: float, *flags: str) -> dict[str, Any]:
    started = time.perf_counter()
    result, exact = train(data, epsilon, *flags)
    name = next(name for name in exact if name.endswith(("_accuracy", "_r2")))
    row = {
        "data": Path(data).stem,
        "epsilon": epsilon,
        "measure": name,
        "rate": result["settings"]["learning_rate"],
    }
    row |= {
        "percent": 100 * exact[name],
        "published": 100 * result[name],
        "facts": result["privacy"]["facts"][0],
    }
    row |= {
        key: exact[f"test_{key}"] for key in ("auc", "calibration_error") if f"test_{key}" in exact
    }
    return row | {"seconds": time.perf_counter() - started}


def run(scratch: str) -> Iterator[Row]:
    tables: list[tuple[str, float, list[str]]] = [(bundled(scratch, "breast_cancer"), 3, [])]
    if not experiment.is_smoke():
        source = experiment.DATA.value[-1]
        tables += [
            (bundled(scratch, "diabetes", scaled=False), 3, ["--task=regression"]),
            (source, 1, []),
        ]
        usual = measure(source, 1, *VALIDATION)
        yield usual | {"factor": 1}
        for factor in 1 / 3, 3:
            yield measure(source, 1, *VALIDATION, f"--learning_rate={usual['rate'] * factor}") | {
                "factor": factor
            }
    for data, epsilon, flags in tables:
        for seed in range(SEEDS[experiment.SIZE.value]):
            yield measure(data, epsilon, *flags, f"--seed={seed}") | {"factor": 1}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = over_seeds(run(scratch), "data", "epsilon", "measure", "factor")
    experiment.write("tabular", rows, panels="data", labels=["measure", "factor"], bars="percent")


if __name__ == "__main__":
    experiment.start(main)
