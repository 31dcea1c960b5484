"""A next-word model on Shakespeare's speakers under every protection: its quality, and the words
that leak.

A last attack plants a word by coin flip, and reads it from the server's view of a distributed
round.

python experiments/federated/keyboard.py --size=cpu --shakespeare=FILE
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
import plays
from scipy import stats

import jaxdp
from common import experiment
from common.results import over_seeds
from common.tables import Row
from jaxdp.data import Dataset
from jaxdp.federated import Clients, Federation, Simulation
from jaxdp.models import LSTM, Model
from jaxdp.studies import FederatedRun, make_clients
from jaxdp.training import Settings

SEEDS = {"smoke": 1, "cpu": 3, "paper": 10}
PLANTED = {"smoke": 20, "cpu": 400, "paper": 4000}
PROTECTIONS = (
    "none",
    "secure_aggregation",
    "central",
    "distributed",
    "local_example",
    "local_user",
)
ADVERSARIES = ("user_by_server", "cohort_by_server", "others_by_user")


def protections(data: Dataset) -> Iterator[Row]:
    cases = [("lstm", name) for name in PROTECTIONS] + [("tied_lstm", "none")]
    for model, name in cases[: 1 if experiment.is_smoke() else None]:
        given: dict[str, Any] = {"epsilon": 8} if Federation(name).is_private else {}
        settings = Federation(name, 1 if experiment.is_smoke() else Federation.rounds, **given)
        for seed in range(SEEDS[experiment.SIZE.value]):
            found = FederatedRun(
                data,
                make_clients(data, None, None, seed),
                Settings(model=model, mechanism="none"),
                settings,
                seed,
            ).run()
            row = {"model": model, "protection": name, "bytes": found.traffic["bytes_per_message"]}
            row |= {key: getattr(found.guarantee, key, None) for key in ("epsilon", "unit")}
            row |= {
                "perplexity": np.exp(found.curve[-1]["loss"]),
                "accuracy": 100 * found.curve[-1]["accuracy"],
            }
            for adversary, (_, fed, guessed, recovered) in zip(
                ADVERSARIES, found.private.recoveries, strict=True
            ):
                row |= {
                    adversary: recovered / fed,
                    f"{adversary}_precision": recovered / max(guessed, 1),
                }
            print(row, flush=True)
            yield row


def embedding(params: Any) -> np.ndarray:
    return np.asarray(params["Embed_0"]["embedding"])


def planted(epsilon: float) -> Row:
    """Each user has one word to itself, and on tails a blank.

    The server knows the update that heads would give.
    """
    count = PLANTED[experiment.SIZE.value]
    coins = np.random.default_rng(0).random(count) < 0.5
    words = np.arange(count)[:, None]
    model = Model(LSTM(count, 8))
    params = model.init(jax.random.key(0), words[:1])
    data = (words, np.where(coins[:, None], words, -1))
    settings = Federation("distributed", 1, count, epsilon=epsilon)
    simulation = Simulation(model.loss, params, Clients(data, np.arange(count)), settings, 0)
    (seen,), plan = simulation.rounds(optax.sgd(1.0)), simulation.plan
    heads = jax.vmap(jax.grad(model.loss), (None, 0))(params, (words, words))
    norms = np.asarray(jax.vmap(optax.tree.norm)(heads))[:, None]
    rows = embedding(heads)[range(count), range(count)] * np.minimum(
        1, simulation.settings.max_norm / norms
    )
    right = int(((((embedding(seen.total) - rows / 2) * rows).sum(axis=1) > 0) == coins).sum())
    # Stricter than the curve that is proved.
    bound = jaxdp.TradeOff.gaussian(1 / plan.noise_multiplier).best_accuracy()
    interval = list(stats.binomtest(right, count).proportion_ci())
    return {
        "unit": "user",
        "epsilon": epsilon,
        "accuracy": right / count,
        "interval": interval,
        "bound": bound,
    }


def main() -> None:
    data = plays.speakers()
    rows = [planted(epsilon) for epsilon in (8, 1)[: 1 if experiment.is_smoke() else None]]
    experiment.write("federated_planted", rows, panels="unit", labels=["epsilon"], bars="accuracy")
    rows = over_seeds(protections(data), "model", "protection", "bytes", "epsilon", "unit")
    experiment.write(
        "federated_keyboard", rows, panels="model", labels=["protection"], bars="user_by_server"
    )


if __name__ == "__main__":
    experiment.start(main)
