"""What it costs to charge a search over learning rates to ε, on an MLP.

python experiments/mechanisms/tuning.py --size=cpu --data=MNIST_FOLDER
"""

from collections.abc import Iterator

from common import experiment
from common.results import over_seeds
from common.tables import Row
from jaxdp.data import Dataset, load
from jaxdp.studies import Tuning
from jaxdp.training import Outcome, Settings, evaluate, fit, prepare

SEEDS = {"smoke": 1, "cpu": 5, "paper": 20}
RATES = (1.0, 4.0, 16.0, 64.0)
DISTRIBUTIONS = ("geometric", "logarithmic")
BASE = Settings(model="mlp", epsilon=3, delta=1e-5, epochs=5)


def searches(data: Dataset, seed: int) -> Iterator[tuple[str, int, Outcome]]:
    if not experiment.is_smoke():
        yield "none: the default rate", 1, fit(prepare(BASE, data, seed))
        tried = [fit(prepare(BASE | {"learning_rate": rate}, data, seed)) for rate in RATES]
        yield (
            "every rate, not charged",
            len(tried),
            max(tried, key=lambda outcome: outcome.curve[-1].accuracy),
        )
    for law in DISTRIBUTIONS[: 1 if experiment.is_smoke() else None]:
        runs = 1.1 if experiment.is_smoke() else 2 * len(RATES)
        best = Tuning(BASE, {"learning_rate": RATES}, data, seed, runs, law).train()
        yield f"{law}, charged", len(best.private["runs"]), best


def run(data: Dataset) -> Iterator[Row]:
    split = data.with_validation(len(data.train.labels) // 6)
    for seed in range(SEEDS[experiment.SIZE.value]):
        for name, runs, best in searches(split, seed):
            noise = best.guarantee and best.guarantee.noise_multiplier
            row = {
                "epsilon": BASE["epsilon"],
                "search": name,
                "noise_multiplier": noise,
                "runs": runs,
            }
            yield row | {
                "test_accuracy": 100
                * evaluate(best.model, best.params, data.held_out, data.num_classes)[0]
            }


def main() -> None:
    rows = over_seeds(run(load(experiment.DATA.value[-1])), "epsilon", "search", "noise_multiplier")
    experiment.write("tuning", rows, panels="epsilon", labels=["search"], bars="test_accuracy")


if __name__ == "__main__":
    experiment.start(main)
