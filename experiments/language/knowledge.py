"""The GNQ paper's common-knowledge experiment: do false sentences, which a model cannot know, score
above true ones?

python experiments/language/knowledge.py --size=cpu
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import corpus
import facts
import leaks
import numpy as np
import optax

import jaxdp
from common import experiment
from common.learner import build_learner
from common.tables import Row
from jaxdp import attacks
from jaxdp.models import LanguageModel
from jaxdp.training import Settings

BATCH_SIZE, RATE = 16, 5e-5
EPOCHS = {"smoke": 1, "cpu": 3, "paper": 40}


def run(model: LanguageModel) -> Iterator[Row]:
    random = np.random.default_rng(0)
    leads, endings, truths = zip(
        *facts.sentences(random)[: 32 if experiment.is_smoke() else None], strict=True
    )
    texts, true, count = list(map(str.__add__, leads, endings)), np.array(truths), len(truths)
    data = corpus.rows(model.tokenizer, texts, 24)
    settings = Settings(
        mechanism="none", batch_size=BATCH_SIZE, epochs=EPOCHS[experiment.SIZE.value]
    )
    optimizer = optax.chain(
        jaxdp.track_gnq(num_examples=count), jaxdp.mean_over_examples(), optax.adamw(RATE)
    )
    learner = build_learner(model, settings, data, count)
    trained = dataclasses.replace(learner, optimizer=lambda _: optimizer).train(
        np.ones(count, bool), random
    )

    def completed(params: Any) -> np.ndarray:
        found = model.generate(
            params, [lead[-20:] if experiment.is_smoke() else lead for lead in leads], 5
        )
        return np.array(
            [text.startswith(ending[:-1]) for text, ending in zip(found, endings, strict=True)]
        )

    scores = {
        "GNQ, maximum": np.asarray(jaxdp.tracked_gnq(trained.opt_state).maxima),
        "loss before tuning": leaks.losses(model, model.weights, data),
        "completed before tuning": completed(model.weights),
        "completed after tuning": completed(trained.params),
    }
    for name, values in scores.items():
        auc = attacks.roc(values[~true], values[true]).auc
        means = {
            "mean_of_true": float(values[true].mean()),
            "mean_of_false": float(values[~true].mean()),
        }
        yield {
            "model": model.name,
            "measure": name,
            **means,
            "auc_of_false": auc.value,
            "interval": list(auc[1:]),
        }


def main() -> None:
    model = (
        corpus.pretrain(corpus.gsm8k())
        if experiment.is_smoke()
        else jaxdp.load_language_model("openai-community/gpt2")
    )
    experiment.write(
        "language_knowledge",
        list(run(model)),
        panels="model",
        labels=["measure"],
        bars="auc_of_false",
    )


if __name__ == "__main__":
    experiment.start(main)
