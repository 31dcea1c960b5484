"""The best accuracy that each ε buys with no outside data. Settings are chosen on validation rows, free of charge.

python experiments/mechanisms/records.py --size=cpu --recipe=scatternet --data=MNIST_FOLDER
"""

import dataclasses
import functools
import json
from collections.abc import Iterator
from pathlib import Path

from absl import flags

from jaxdp.cli import experiment
from jaxdp.data.dataset import Dataset
from jaxdp.data.load import load
from jaxdp.models.features import OnFeatures
from jaxdp.reports.experiment import over_seeds
from jaxdp.reports.tables import Row
from jaxdp.studies.search import walk_to_least
from jaxdp.training.assembly import extract
from jaxdp.training.job import prepare
from jaxdp.training.settings import Settings
from jaxdp.training.trainer import fit

SEEDS = {"smoke": 1, "cpu": 5, "paper": 20}
RATES = tuple(2.0**power for power in range(-3, 8))
FIRST_RATES = {3: 4.0, 1: 2.0, 8: 8.0}
RECIPE = flags.DEFINE_enum("recipe", "scatternet", ["scatternet", "norm_cnn"], "The model.")
EPSILONS = flags.DEFINE_multi_enum("epsilons", ["3", "1", "8"], ["3", "1", "8"], "The rows to run. Others are kept.")


def accuracy(settings: Settings, data: Dataset, features: Dataset | None, seed: int) -> float:
    job = prepare(settings, data, seed, features=features, evaluations=1)
    return round(100 * fit(job).curve[-1].accuracy, 4)


def choose(base: Settings, data: Dataset, features: Dataset | None) -> tuple[Settings, str]:
    """The best rate, with or without shifts, and each validation accuracy that was seen."""
    held_out, seen = len(data.train.labels) // 6, []
    split = data.with_validation(held_out), features and features.with_validation(held_out)

    @functools.cache
    def error(settings: Settings) -> float:
        found = accuracy(settings, *split, seed=100)
        changes = {
            "shifted": settings.augment,
            "2 views": settings.views == 2,
            "longer": settings.epochs != base.epochs,
        }
        seen.append(", ".join([f"{settings.learning_rate:g}", *filter(changes.get, changes)]) + f": {found:.2f}")
        print(f"ε = {settings.epsilon}, rate {seen[-1]}", flush=True)
        return -found

    def at(rate: float) -> Settings:
        return dataclasses.replace(base, learning_rate=rate)

    best = at(walk_to_least(lambda rate: error(at(rate)), RATES, base.learning_rate or 0)[0])
    shifted = [] if features else [dataclasses.replace(best, augment="shift", views=1)]
    best = min([best, *shifted], key=error)
    if best.augment and best.epsilon == 3:  # where shifts help, the headline budget also tries twice the work
        longer = dataclasses.replace(best, epochs=2 * (best.epochs or 0), learning_rate=(best.learning_rate or 0) / 2)
        best = min([best, longer, dataclasses.replace(best, views=2)], key=error)
    return best, "; ".join(seen)


def run(data: Dataset) -> Iterator[list[Row]]:
    model, mechanism = RECIPE.value, "dpftrl" if RECIPE.value == "norm_cnn" else "dpsgd"
    built = prepare(Settings(model, noise_multiplier=1), data).model
    features = extract(built, data) if isinstance(built, OnFeatures) else None
    for epsilon in [8] if experiment.is_smoke() else map(int, EPSILONS.value):
        epochs = 2 if experiment.is_smoke() else 10 if epsilon == 1 else 20
        base = Settings(
            model, mechanism, epsilon=epsilon, delta=1e-5, epochs=epochs, learning_rate=FIRST_RATES[epsilon]
        )
        best, seen = (base, "") if experiment.is_smoke() else choose(base, data, features)
        names = [name for name in ("epochs", "learning_rate", "augment", "views") if vars(best)[name]]
        line = " ".join(f"--{name}={vars(best)[name]}" for name in ("model", "mechanism", *names))
        row = {"epsilon": epsilon, "flags": line, "validation_by_rate": seen}
        seeds = range(SEEDS[experiment.SIZE.value])
        yield over_seeds((row | {"test_accuracy": accuracy(best, data, features, seed)} for seed in seeds), *row)


def main() -> None:
    for source in experiment.DATA.value:
        name = f"records_{RECIPE.value}_{Path(source).stem}"
        saved = Path(experiment.OUT.value) / f"{name}.json"
        rows = {row["epsilon"]: row for row in json.loads(saved.read_bytes())["rows"]} if saved.exists() else {}
        for found in run(load(source)):  # saved as it goes, since it is long
            rows |= {row["epsilon"]: row for row in found}
            ordered = [rows[epsilon] for epsilon in sorted(rows)]
            experiment.write(name, ordered, panels="epsilon", labels=["flags"], bars="test_accuracy")


if __name__ == "__main__":
    experiment.start(main)
