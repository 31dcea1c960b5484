"""Compares candidates for each model's default settings at ε = 3, on validation rows only.

python experiments/tune_defaults.py --size=cpu --study=cnn --data=MNIST_FOLDER
"""

from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from common import experiment
from common.tables import Row
from jaxdp.data import Dataset, Split, load
from jaxdp.training import Settings, fit, prepare


def rates(model: str, *learning_rates: float, **others: Any) -> list[Settings]:
    return [Settings(model=model, learning_rate=rate, **others) for rate in learning_rates]


STUDIES = {
    "dense": rates("linear", 1, 2, 4, 8) + rates("mlp", 0.5, 1, 2, 4),
    "cnn": rates("cnn", 3, 4),
    "deep": rates("deep_cnn", 3e-3, 1e-2, 3e-2) + rates("resnet", 1e-2, 3e-2, 1e-1),
    "gpt": rates("gpt", 3e-3, 1e-2, 3e-2),
}
SEEDS = {"smoke": 1, "cpu": 1, "paper": 5}

STUDY = flags.DEFINE_enum(
    "study", "dense", list(STUDIES), "Which models to tune. For gpt, --data is a .txt file."
)


def characters(path: Path, rows: int = 2400, length: int = 32) -> Dataset:
    """The start of an ASCII text, cut into rows of characters."""
    tokens = np.frombuffer(path.read_bytes()[: rows * (length + 1)], np.uint8).reshape(
        rows, length + 1
    )
    split = Split(tokens[:, :-1], tokens[:, 1:])
    return Dataset.checked(str(path), split, split)


def run(size: str, study: str, sources: list[str]) -> list[Row]:
    rows: list[Row] = []
    for source in sources:
        dataset = characters(Path(source)) if source.endswith(".txt") else load(source)
        dataset = dataset.with_validation(len(dataset.train.labels) // 6)
        for settings in (
            [Settings(epochs=1, noise_multiplier=1)] if size == "smoke" else STUDIES[study]
        ):
            outcomes = [
                fit(prepare(settings, dataset, seed)) for seed in range(100, 100 + SEEDS[size])
            ]
            shown = ("model", "batch_size", "epochs", "optimizer", "schedule", "learning_rate")
            accuracies = [100 * outcome.curve[-1].accuracy for outcome in outcomes]
            rows.append(
                {"data": Path(source).name}
                | {name: outcomes[0].settings[name] for name in shown}
                | {"seeds": len(outcomes), "validation_accuracy": float(np.mean(accuracies))}
            )
            print(rows[-1], flush=True)
    return rows


def main() -> None:
    rows = run(experiment.SIZE.value, STUDY.value, experiment.DATA.value)
    name = "_".join(["tune", STUDY.value, *(Path(source).stem for source in experiment.DATA.value)])
    experiment.write(
        name,
        rows,
        panels="data",
        labels=("model", "schedule", "learning_rate"),
        bars="validation_accuracy",
    )


if __name__ == "__main__":
    experiment.start(main)
