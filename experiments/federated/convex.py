"""The asynchronous algorithm on logistic regression: its noise, its batch size, and its network.

Ten clients each take five passes over 1,000 rows. Each case gets the rate that is best on
validation rows.

python experiments/federated/convex.py --size=cpu --data=MNIST_FOLDER
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from common import experiment
from common.results import over_seeds
from common.search import walk_to_least
from common.tables import Row
from jaxdp.data import Split, load
from jaxdp.federated import AsynchronousSimulation, Clients, Federation, Network
from jaxdp.models import build as build_model
from jaxdp.training import evaluate

CLIENTS, ROWS, EPOCHS = 10, 1000, 5
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
SEEDS = {"smoke": 1, "cpu": 5, "paper": 20}


def cases() -> Iterator[tuple[str, str, dict[str, Any], Network]]:
    for sigma in 0.5, 1, 2, 4, 8:
        yield "σ", f"σ = {sigma}", {"noise_multiplier": 2 * sigma}, Network()
    for size in 10, 50, 250, 1000:
        yield (
            "batch size, at σ = 2",
            f"m = {size}",
            {"noise_multiplier": 4, "batch_size": size},
            Network(),
        )
        yield "batch size, at ε = 2", f"m = {size}", {"epsilon": 2, "batch_size": size}, Network()
    slow = Network(latency=1, stragglers=0.3)
    networks = {
        "latency 1": Network(latency=1),
        "latency 10": Network(latency=10),
        "30% lost": Network(latency=1, message_loss=0.3),
        "60% lost": Network(latency=1, message_loss=0.6),
        "3 stragglers": slow,
        "3 stragglers, staleness 3": dataclasses.replace(slow, max_staleness=3),
    }
    yield from (
        ("network, at σ = 2", name, {"noise_multiplier": 4}, network)
        for name, network in networks.items()
    )
    yield (
        "clipping, at σ = 2",
        "whole batch",
        {"noise_multiplier": 4, "clipping": "batch"},
        Network(),
    )


def run() -> Iterator[Row]:
    data, smoke = load(experiment.DATA.value[-1]), experiment.is_smoke()
    count = min(CLIENTS * ROWS, len(data.train.labels) * 2 // 3)
    train, validation = (
        Split(*(x[part] for x in data.train))
        for part in (slice(count), slice(count, count * 3 // 2))
    )
    model = build_model("linear", train.inputs.shape[1:], data.num_classes)
    clients = Clients(train, np.arange(count) % CLIENTS)
    initial = model.init(jax.random.key(0), train.inputs[:1])
    for study, name, given, network in list(cases())[: 1 if smoke else None]:
        clipping, size = given.pop("clipping", "example"), given.setdefault("batch_size", 50)
        settings = Federation(
            "local_example", EPOCHS * count // CLIENTS // size, max_norm=1, **given
        )
        start = functools.partial(
            AsynchronousSimulation, model.loss, initial, clients, settings, network, clipping
        )

        def train_at(rate: float, seed: int, start: Any = start) -> tuple[Any, Any]:
            simulation = start(seed)
            return simulation, collections.deque(simulation.moments(rate), maxlen=1)[0]

        def validation_loss(rate: float, train_at: Any = train_at) -> float:
            return evaluate(model, train_at(rate, 99)[1].params, validation, data.num_classes)[1]

        rate = 0.3 if smoke else walk_to_least(validation_loss, RATES, 0.1)[0]
        for seed in range(SEEDS[experiment.SIZE.value]):
            simulation, last = train_at(rate, seed)
            accuracy, loss = evaluate(model, last.params, data.held_out, data.num_classes)
            stated, traffic = simulation.ledgers.guarantee(), simulation.traffic
            row = {
                "study": study,
                "case": name,
                "rate": rate,
                "sigma": stated.noise_multiplier / 2,
                "epsilon": stated.epsilon,
            }
            applied = traffic["applied"] / simulation.ledgers.sent.sum()
            yield row | {
                "test_accuracy": 100 * accuracy,
                "test_loss": loss,
                "share_applied": applied,
                "time": last.time,
            }


def main() -> None:
    rows = over_seeds(run(), "study", "case", "rate", "sigma", "epsilon")
    experiment.write(
        "federated_convex", rows, panels="study", labels=["case"], bars="test_accuracy"
    )


if __name__ == "__main__":
    experiment.start(main)
