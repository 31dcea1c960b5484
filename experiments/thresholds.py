"""Tables whose label is a threshold on one input, with no schema and with public bounds.

python experiments/thresholds.py --size=cpu
"""

import csv
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common import experiment
from common.command import train
from common.results import over_seeds
from common.tables import Row

ROWS, EPSILON = 10_000, 3
SEEDS = {"smoke": 1, "cpu": 3, "paper": 20}

# Its columns, whether each row is positive, and the bounds of the numbers.
Table = tuple[dict[str, Any], np.ndarray, list[float] | None]


def tables() -> dict[str, Table]:
    random = np.random.default_rng(0)
    normal = random.normal(size=ROWS)
    fever, ph = (37.3 + 0.8 * normal).round(1), (7.4 + 0.05 * normal).round(3)
    latitude, born = (40.7 + 0.1 * normal).round(4), random.integers(1930, 2006, ROWS)
    amount, wide = np.exp(5 + 2 * normal).round(2), random.normal(100, 10, (49, ROWS)).round(2)
    minutes = random.integers(365 * 24 * 60, size=ROWS)
    times = (np.datetime64("2024-01-01T00:00") + minutes).astype(str)
    return {
        "temperature ≥ 38": ({"x": fever}, fever >= 38, [34, 42]),
        "pH < 7.35": ({"x": ph}, ph < 7.35, [7.1, 7.7]),
        "latitude > 40.7": ({"x": latitude}, latitude > 40.7, [40, 41.4]),
        "born before 1960": ({"x": born}, born < 1960, [1930, 2005]),
        "a skewed amount > 20": ({"x": amount}, amount > 20, None),
        "a timestamp's hour ≥ 12": ({"x": times}, minutes // 60 % 24 >= 12, None),
        "the first of 49 columns": (
            {f"x{n}": x for n, x in enumerate(wide)},
            wide[0] > 100,
            [50, 150],
        ),
        "2% positives": ({"x": normal.round(4)}, normal > 2.054, [-5, 5]),
    }


def run(folder: Path) -> Iterator[Row]:
    data, schema = folder / "table.csv", folder / "schema.json"
    for name, (columns, is_positive, bounds) in tables().items():
        with data.open("w", newline="") as file:
            labels = np.where(is_positive, "yes", "no")
            csv.writer(file).writerows(
                [[*columns, "y"], *zip(*columns.values(), labels, strict=True)]
            )
        schema.write_text(json.dumps(dict.fromkeys(columns, bounds)))
        choices = {"none": [], "bounds": [f"--schema={schema}"]} if bounds else {"none": []}
        for given, flags in choices.items():
            for seed in range(SEEDS[experiment.SIZE.value]):
                # So that a rare class is kept.
                named = "--label=y", "--classes=no,yes", f"--seed={seed}"
                _, exact = train(str(data), EPSILON, *named, *flags)
                yield {
                    "label": name,
                    "schema": given,
                    "accuracy": 100 * exact["test_accuracy"],
                    "positives_found": 100 * exact["test_recall"]["yes"],
                }
        if experiment.is_smoke():
            return


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = over_seeds(run(Path(folder)), "label", "schema")
    experiment.write("thresholds", rows, panels="schema", labels=["label"], bars="accuracy")


if __name__ == "__main__":
    experiment.start(main)
