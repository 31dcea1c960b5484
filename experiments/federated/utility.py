"""What each protection costs a linear model on 1,000 clients at ε = 8, and what tolerating dropouts
adds.

python experiments/federated/utility.py --size=cpu --data=MNIST_FOLDER
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optax

from common import experiment
from common.results import over_seeds
from common.tables import Row
from jaxdp.data import load
from jaxdp.federated import Federation
from jaxdp.studies import FederatedRun, make_clients
from jaxdp.training import Settings

SEEDS = {"smoke": 1, "cpu": 3, "paper": 10}
CASES: dict[str, dict[str, Any]] = {
    "distributed": {"protection": "distributed"},
    "none": {"protection": "none", "epsilon": None},
    "central": {"protection": "central", "sampling": "shuffle"},
    "central, with amplification": {"protection": "central"},
    "distributed, tolerating a third gone": {
        "protection": "distributed",
        "tolerated_dropout": 1 / 3,
    },
    "distributed, a third gone and a tenth colluding": {
        "protection": "distributed",
        "dropout": 1 / 3,
        "collusion": 0.1,
    },
    "local_example": {"protection": "local_example"},
    "local_user": {"protection": "local_user"},
}


def run() -> Iterator[Row]:
    data, smoke = load(experiment.DATA.value[-1]), experiment.is_smoke()
    for name, given in list(CASES.items())[: 1 if smoke else None]:
        for seed in range(SEEDS[experiment.SIZE.value]):
            settings = Federation(rounds=4 if smoke else 40, **dict[str, Any](epsilon=8) | given)
            clients = make_clients(data, 100 if smoke else 1000, None, seed)
            found = FederatedRun(data, clients, Settings(mechanism="none"), settings, seed).run()
            row = {
                "data": Path(experiment.DATA.value[-1]).name,
                "case": name,
                "test_accuracy": 100 * found.curve[-1]["accuracy"],
            } | found.traffic
            if guarantee := found.guarantee:
                row |= {
                    "epsilon": guarantee.epsilon,
                    "unit": guarantee.unit,
                    "neighbouring": guarantee.neighbouring,
                }
            if guarantee and name == "local_user":  # a message's greatest norm, over its noise's
                row["signal_to_noise"] = 1 / (
                    guarantee.noise_multiplier * math.sqrt(optax.tree.size(found.params))
                )
            print(row, flush=True)
            yield row


def main() -> None:
    rows = over_seeds(
        run(),
        "data",
        "case",
        "bytes_per_message",
        "epsilon",
        "unit",
        "neighbouring",
        "signal_to_noise",
    )
    experiment.write(
        "federated_utility", rows, panels="data", labels=["case"], bars="test_accuracy"
    )


if __name__ == "__main__":
    experiment.start(main)
