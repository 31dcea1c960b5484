"""A classifier that is trained on a DP-GAN's samples, against one that is trained with DP-SGD, at ε
= 10.

python experiments/mechanisms/synthetic.py --size=cpu --data=MNIST_FOLDER
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib import image

from common import experiment
from common.results import over_seeds
from common.tables import Row
from jaxdp.data import Dataset, Split, load
from jaxdp.training import Job, Outcome, Settings, fit, prepare

SEEDS = {"smoke": 1, "cpu": 3, "paper": 10}
TURNS = (1, 2, 5, 20)
GAN = Settings(model="gan", epsilon=10, delta=1e-5)


def train(job: Job) -> Outcome:
    return fit(dataclasses.replace(job, evaluations=1))


def accuracy(job: Job) -> float:
    return 100 * train(job).curve[-1].accuracy


def draw_samples(path: Path, samples: Split) -> None:
    """A row of the first ten pictures for each class."""
    rows = [
        np.hstack(list(samples.inputs[samples.labels == label][:10]))
        for label in np.unique(samples.labels)
    ]
    image.imsave(path, np.vstack(rows).squeeze(), cmap="gray")


def choose_turns(data: Dataset) -> Iterator[Row]:
    split = data.with_validation(len(data.train.labels) // 6)
    for turns in TURNS:
        found = accuracy(prepare(GAN | {"discriminator_steps": turns}, split, 100))
        print(f"{turns} discriminator steps: {found:.2f}", flush=True)
        yield {
            "split": "validation",
            "model": "mlp",
            "trained": "on samples",
            "turns": turns,
            "accuracy": found,
        }


def compare(settings: Settings, data: Dataset) -> Iterator[Row]:
    for seed in range(SEEDS[experiment.SIZE.value]):
        samples = train(prepare(settings, data, seed)).samples
        assert samples
        if seed == 0:
            Path(experiment.OUT.value).mkdir(parents=True, exist_ok=True)
            draw_samples(Path(experiment.OUT.value) / "synthetic_samples.png", samples)
        synthetic = Dataset(samples, data.held_out, data.num_classes)
        for model in ("mlp",) if experiment.is_smoke() else ("mlp", "norm_cnn"):
            row, turns = {"split": "test", "model": model}, settings["discriminator_steps"]
            found = accuracy(
                prepare(Settings(model=model, mechanism="none", epochs=3), synthetic, seed)
            )
            yield row | {"trained": "on samples", "turns": turns, "accuracy": found}
            direct = Settings(
                model=model, epsilon=GAN["epsilon"], delta=GAN["delta"], batch_size=512, epochs=10
            )
            yield row | {
                "trained": "with DP-SGD",
                "turns": None,
                "accuracy": accuracy(prepare(direct, data, seed)),
            }


def main() -> None:
    data = load(experiment.DATA.value[-1])
    tried = [] if experiment.is_smoke() else list(choose_turns(data))
    turns = max(tried, key=lambda row: row["accuracy"])["turns"] if tried else 2
    compared = compare(GAN | {"discriminator_steps": turns}, data)
    rows = over_seeds([*tried, *compared], "split", "model", "trained", "turns")
    experiment.write(
        "synthetic", rows, panels="split", labels=["model", "trained", "turns"], bars="accuracy"
    )


if __name__ == "__main__":
    experiment.start(main)
