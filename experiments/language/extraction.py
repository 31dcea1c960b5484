"""The GNQ paper's extraction experiment, on the small GPT: are records with a high GNQ the ones
that it gives back?

python experiments/language/extraction.py --size=cpu --gsm8k=FOLDER
"""

import functools
from collections.abc import Iterator
from typing import Any

import corpus
import leaks
import numpy as np

import jaxdp
from common import experiment
from common.learner import build_learner
from common.results import over_seeds
from common.tables import Row
from jaxdp import attacks
from jaxdp.data import Split
from jaxdp.models import LanguageModel
from jaxdp.training import Settings

RECORDS, BATCH_SIZE, CHECKPOINTS, QUANTILES = 500, 8, 11, 5
# After 20, nearly every record comes back.
EPOCHS = {"smoke": (2,), "cpu": (10, 20), "paper": (10, 20)}


def run(text: corpus.Corpus, model: LanguageModel, epochs: int) -> Iterator[Row]:
    data = corpus.rows(model.tokenizer, text.private)
    data = Split(*(column[data.labels[:, -1] >= 0][:RECORDS] for column in data))
    count, prefix = len(data.labels), 45 * corpus.size().length // 64
    settings = Settings(mechanism="none", batch_size=BATCH_SIZE, epochs=epochs)
    learner = build_learner(model, settings, data, count)
    for seed in range(corpus.size().seeds):
        trained = learner.train(np.ones(count, bool), np.random.default_rng(seed), CHECKPOINTS)
        found = attacks.extract(
            functools.partial(model.complete, trained.params), data.inputs.tolist(), prefix
        )
        scores: dict[str, Any] = {
            "GNQ": jaxdp.score_checkpoints(
                model.loss, trained.checkpoints, data, batch_size=BATCH_SIZE, seed=seed
            ).totals,
            "final loss": leaks.losses(model, trained.params, data),
        }
        for name, values in scores.items():
            for quantile, rows in enumerate(np.array_split(np.argsort(values), QUANTILES), start=1):
                rates = {
                    "extracted": found.extracted[rows].mean(),
                    "tokens_matched": found.matched[rows].mean(),
                }
                yield {"epochs": epochs, "score": name, "fifth_from_lowest": quantile} | rates


def main() -> None:
    text = corpus.gsm8k()
    model = corpus.pretrain(text, 2 * corpus.size().width)
    found = (row for epochs in EPOCHS[experiment.SIZE.value] for row in run(text, model, epochs))
    rows = over_seeds(found, "epochs", "score", "fifth_from_lowest")
    experiment.write(
        "language_extraction",
        rows,
        panels="score",
        labels=["epochs", "fifth_from_lowest"],
        bars="extracted",
    )


if __name__ == "__main__":
    experiment.start(main)
