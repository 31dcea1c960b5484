"""The best accuracy that each ε buys with no outside data.

Settings are chosen on validation rows, free of charge.

python experiments/mechanisms/records.py --size=cpu --recipe=scatternet --data=MNIST_FOLDER
"""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import flags

from common import experiment
from common.results import over_seeds
from common.search import walk_to_least
from common.tables import Row
from jaxdp.data import Dataset, load
from jaxdp.training import Settings, extract_features, fit, prepare

SEEDS = {"smoke": 1, "cpu": 5, "paper": 20}
RATES = tuple(2.0**power for power in range(-3, 8))
FIRST_RATES = {3: 4.0, 1: 2.0, 8: 8.0}
RECIPE = flags.DEFINE_enum("recipe", "scatternet", ["scatternet", "norm_cnn"], "The model.")
EPSILONS = flags.DEFINE_multi_enum(
    "epsilons", ["3", "1", "8"], ["3", "1", "8"], "The rows to run. Others are kept."
)


def accuracy(settings: Settings, data: Dataset, features: Dataset | None, seed: int) -> float:
    job = prepare(settings, data, seed, features=features, evaluations=1)
    return round(100 * fit(job).curve[-1].accuracy, 4)


def choose(base: Settings, data: Dataset, features: Dataset | None) -> tuple[Settings, str]:
    """The best rate, with or without shifts, and each validation accuracy that was seen."""
    held_out, seen = len(data.train.labels) // 6, []
    split = data.with_validation(held_out), features and features.with_validation(held_out)

    @functools.cache
    def error(rate: float, views: int | None = None, longer: bool = False) -> float:
        found = accuracy(at(rate, views, longer), *split, seed=100)
        changes = {"shifted": views, "2 views": views == 2, "longer": longer}
        seen.append(", ".join([f"{rate:g}", *filter(changes.get, changes)]) + f": {found:.2f}")
        print(f"ε = {base['epsilon']}, rate {seen[-1]}", flush=True)
        return -found

    def at(rate: float, views: int | None = None, longer: bool = False) -> Settings:
        epochs = 2 * base["epochs"] if longer else base["epochs"]
        return base | {
            "learning_rate": rate,
            "epochs": epochs,
            "views": views,
            "augment": views and "shift",
        }

    rate = walk_to_least(lambda rate: error(rate), RATES, base["learning_rate"])[0]
    choices: list[tuple[Any, ...]] = [(rate,)] if features else [(rate,), (rate, 1)]
    # Where shifts help, the headline budget also tries twice the work.
    if not features and error(rate, 1) < error(rate) and base["epsilon"] == 3:
        choices += [(rate / 2, 1, True), (rate, 2)]
    return at(*min(choices, key=lambda choice: error(*choice))), "; ".join(seen)


def run(data: Dataset) -> Iterator[list[Row]]:
    model, mechanism = RECIPE.value, "dpftrl" if RECIPE.value == "norm_cnn" else "dpsgd"
    built = prepare(Settings(model=model, noise_multiplier=1), data).model
    features = extract_features(built, data)
    for epsilon in [8] if experiment.is_smoke() else map(int, EPSILONS.value):
        epochs = 2 if experiment.is_smoke() else 10 if epsilon == 1 else 20
        base = Settings(
            model=model,
            mechanism=mechanism,
            epsilon=epsilon,
            delta=1e-5,
            epochs=epochs,
            learning_rate=FIRST_RATES[epsilon],
        )
        best, seen = (base, "") if experiment.is_smoke() else choose(base, data, features)
        names = [name for name in ("epochs", "learning_rate", "augment", "views") if best[name]]
        line = " ".join(f"--{name}={best[name]}" for name in ("model", "mechanism", *names))
        row = {"epsilon": epsilon, "flags": line, "validation_by_rate": seen}
        seeds = range(SEEDS[experiment.SIZE.value])
        yield over_seeds(
            (row | {"test_accuracy": accuracy(best, data, features, seed)} for seed in seeds), *row
        )


def main() -> None:
    for source in experiment.DATA.value:
        name = f"records_{RECIPE.value}_{Path(source).stem}"
        saved = Path(experiment.OUT.value) / f"{name}.json"
        rows = (
            {row["epsilon"]: row for row in json.loads(saved.read_bytes())["rows"]}
            if saved.exists()
            else {}
        )
        for found in run(load(source)):  # saved as it goes, since it is long
            rows |= {row["epsilon"]: row for row in found}
            ordered = [rows[epsilon] for epsilon in sorted(rows)]
            experiment.write(
                name, ordered, panels="epsilon", labels=["flags"], bars="test_accuracy"
            )


if __name__ == "__main__":
    experiment.start(main)
