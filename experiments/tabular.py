"""A table at ε = 1, preprocessing included: rates around the default on validation rows, then the default on test rows.

python experiments/tabular.py --size=cpu --data=ADULT_FOLDER
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn import datasets

from jaxdp.cli import experiment
from jaxdp.data.dataset import Dataset
from jaxdp.data.load import load
from jaxdp.reports.experiment import over_seeds
from jaxdp.reports.tables import Row
from jaxdp.training.run import Run
from jaxdp.training.settings import Settings

SEEDS = {"smoke": 1, "cpu": 3, "paper": 20}
RATE_FACTORS = (1 / 3, 1, 3)


def bundled(name: str, **options: bool) -> Dataset:
    """One of scikit-learn's small tables, through a file."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "table.csv")
        np.savetxt(path, np.c_[getattr(datasets, f"load_{name}")(return_X_y=True, **options)], "%.6f", ",")
        return load(str(path))


def measure(name: str, data: Dataset, settings: Settings, seed: int) -> Row:
    started, run = time.perf_counter(), Run(settings, data, seed)
    score = run.train().curve[-1].accuracy
    setup = {"data": name, "epsilon": settings.epsilon, "measure": str(data.metric), "rate": run.settings.learning_rate}
    return setup | {"percent": 100 * score, "seconds": time.perf_counter() - started}


def run() -> Iterator[Row]:
    tables = [("breast_cancer", bundled("breast_cancer"), 3.0)]
    if not experiment.is_smoke():
        source = experiment.DATA.value[-1]
        tables += [("diabetes", bundled("diabetes", scaled=False), 3.0), (Path(source).name, data := load(source), 1.0)]
        split = data.with_validation(len(data.train.labels) // 5)
        usual = float(Run(Settings(epsilon=1), split).settings.learning_rate or 0)
        yield from (
            measure(tables[-1][0], split, Settings(epsilon=1, learning_rate=usual * x), 100) for x in RATE_FACTORS
        )
    for name, data, epsilon in tables:
        yield from (
            measure(name, data, Settings(epsilon=epsilon), seed) for seed in range(SEEDS[experiment.SIZE.value])
        )


def main() -> None:
    rows = over_seeds(run(), "data", "epsilon", "measure", "rate")
    experiment.write("tabular", rows, panels="data", labels=["measure", "rate"], bars="percent")


if __name__ == "__main__":
    experiment.start(main)
