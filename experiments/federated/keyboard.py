"""A next-word model on Shakespeare's speakers under every protection: its quality, and the words that leak.

A last attack plants a word by coin flip, and reads it from the server's view of a distributed round.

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
from jaxdp.cli import experiment
from jaxdp.data.dataset import Dataset
from jaxdp.federated.rounds import Simulation
from jaxdp.federated.settings import PROTECTIONS, Federation
from jaxdp.models.lstm import LSTM
from jaxdp.models.model import Model
from jaxdp.reports.experiment import over_seeds
from jaxdp.reports.tables import Row
from jaxdp.sampling.clients import Clients
from jaxdp.studies.clients import make_clients
from jaxdp.studies.federation import Study, embedding
from jaxdp.training.settings import Settings

SEEDS = {"smoke": 1, "cpu": 3, "paper": 10}
PLANTED = {"smoke": 20, "cpu": 400, "paper": 4000}
ADVERSARIES = ("user_by_server", "cohort_by_server", "others_by_user")


def protections(data: Dataset) -> Iterator[Row]:
    cases = [("lstm", name) for name in PROTECTIONS] + [("tied_lstm", "none")]
    for model, name in cases[: 1 if experiment.is_smoke() else None]:
        given: dict[str, Any] = {"epsilon": 8} if "epsilon" in PROTECTIONS[name] else {}
        settings = Federation(name, 1 if experiment.is_smoke() else Federation.rounds, **given)
        for seed in range(SEEDS[experiment.SIZE.value]):
            found = Study(data, make_clients(data, None, None, seed), Settings(model, "none"), settings, seed).run()
            row = {"model": model, "protection": name, "bytes": found.traffic["bytes_per_message"]}
            row |= {key: getattr(found.guarantee, key, None) for key in ("epsilon", "unit")}
            row |= {"perplexity": np.exp(found.curve[-1]["loss"]), "accuracy": 100 * found.curve[-1]["accuracy"]}
            for adversary, (_, fed, guessed, recovered) in zip(ADVERSARIES, found.private.recoveries, strict=True):
                row |= {adversary: recovered / fed, f"{adversary}_precision": recovered / max(guessed, 1)}
            print(row, flush=True)
            yield row


def planted(epsilon: float) -> Row:
    """Each user has one word to itself, and on tails a blank. The server knows the update that heads would give."""
    count = PLANTED[experiment.SIZE.value]
    coins, words, model = np.random.default_rng(0).random(count) < 0.5, np.arange(count)[:, None], Model(LSTM(count, 8))
    params, data = model.init(jax.random.key(0), words[:1]), (words, np.where(coins[:, None], words, -1))
    settings = Federation("distributed", 1, count, epsilon=epsilon)
    simulation = Simulation(model.loss, params, Clients(data, np.arange(count)), settings, 0)
    (seen,), terms = simulation.rounds(optax.sgd(1.0)), simulation.terms
    heads = jax.vmap(jax.grad(model.loss), (None, 0))(params, (words, words))
    norms = np.asarray(jax.vmap(optax.tree.norm)(heads))[:, None]
    rows = embedding(heads)[range(count), range(count)] * np.minimum(1, simulation.settings.max_norm / norms)
    right = int(((((embedding(seen.total) - rows / 2) * rows).sum(axis=1) > 0) == coins).sum())
    bound = jaxdp.TradeOff.gaussian(
        1 / terms.noise_multiplier
    ).best_accuracy()  # stricter than the curve that is proved
    interval = list(stats.binomtest(right, count).proportion_ci())
    return {"unit": "user", "epsilon": epsilon, "accuracy": right / count, "interval": interval, "bound": bound}


def main() -> None:
    data = plays.speakers()
    rows = [planted(epsilon) for epsilon in (8, 1)[: 1 if experiment.is_smoke() else None]]
    experiment.write("federated_planted", rows, panels="unit", labels=["epsilon"], bars="accuracy")
    rows = over_seeds(protections(data), "model", "protection", "bytes", "epsilon", "unit")
    experiment.write("federated_keyboard", rows, panels="model", labels=["protection"], bars="user_by_server")


if __name__ == "__main__":
    experiment.start(main)
