"""Compares the server's rates for each model, on validation rows only, with every other setting at
its default.

python experiments/federated/defaults.py --size=cpu --data=digits,MNIST_FOLDER --shakespeare=FILE
"""

from collections.abc import Iterator
from pathlib import Path

import plays

from common import experiment
from common.results import over_seeds
from common.tables import Row
from jaxdp.data import Dataset, load
from jaxdp.federated import Federation
from jaxdp.studies import FederatedRun, make_clients
from jaxdp.training import Settings

SEEDS = {"smoke": 1, "cpu": 2, "paper": 5}
RATES = {
    "linear": (0.01, 0.03, 0.1, 0.3),
    "mlp": (0.003, 0.01, 0.03, 0.1),
    "cnn": (0.003, 0.01, 0.03),
    "lstm": (0.003, 0.01, 0.03, 0.1),
}


def cases() -> Iterator[tuple[str, str, Dataset]]:
    for source in experiment.DATA.value:
        data = load(source)
        data = data.with_validation(len(data.train.labels) // 6)
        models = ("linear", "mlp") if source == "digits" else ("linear", "mlp", "cnn")
        yield from ((Path(source).name, model, data) for model in models)
    yield "Shakespeare", "lstm", plays.speakers().with_validation(40)


def run() -> Iterator[Row]:
    for source, model, data in cases():
        for rate in RATES[model]:
            for seed in range(100, 100 + SEEDS[experiment.SIZE.value]):
                server = Settings(model=model, mechanism="none", learning_rate=rate)
                last = (
                    FederatedRun(
                        data, make_clients(data, None, None, seed), server, Federation(), seed
                    )
                    .run()
                    .curve[-1]
                )
                yield {
                    "case": f"{model}, {source}",
                    "rate": rate,
                    "validation_accuracy": 100 * last["accuracy"],
                    "validation_loss": last["loss"],
                }
                if experiment.is_smoke():
                    return


def main() -> None:
    rows = over_seeds(run(), "case", "rate")
    experiment.write(
        "federated_defaults", rows, panels="case", labels=["rate"], bars="validation_accuracy"
    )


if __name__ == "__main__":
    experiment.start(main)
