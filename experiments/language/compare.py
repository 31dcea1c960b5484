"""No privacy, DP-SGD and DP-BloGS on the small GPT.

Each gets the learning rate that is best on validation records.

python experiments/language/compare.py --size=cpu --gsm8k=FOLDER
python experiments/language/compare.py --size=cpu --gsm8k=FOLDER --shakespeare=FILE --study=beyond
"""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import corpus
import jax
import leaks
import numpy as np
from absl import flags
from corpus import Corpus
from scipy import stats

from common import experiment
from common.learner import Learner, build_learner
from common.results import over_seeds
from common.search import walk_to_least
from common.tables import Row
from jaxdp.data import Dataset, Split
from jaxdp.models import LanguageModel
from jaxdp.tasks import NextToken
from jaxdp.training import Settings, prepare

STUDY = flags.DEFINE_enum(
    "study", "range", ["range", "beyond"], "range: of ε. beyond: LoRA, more records, other text."
)

RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
MAX_NORM = 0.05  # low enough that DP-BloGS can claim 1; Adam undoes the scale
CANARIES = 16
KEYS = (
    "case",
    "mechanism",
    "target",
    "epsilon",
    "claimed_epsilon",
    "audited_lower_bound",
    "rate",
    "rates",
    "validation_by_rate",
)
Method = tuple[str, float | None]


class Tried(NamedTuple):
    perplexity: float
    settings: Settings
    learner: Learner


def tune(chosen: Settings, model: LanguageModel, train: Split, validation: Split) -> list[Tried]:
    """Walks along the rates until the best on the validation records lies between two worse
    ones.
    """
    count, tried = len(train.labels), dict[float, Tried]()

    def perplexity(rate: float) -> float:
        settings = chosen | {"learning_rate": rate}
        learner = build_learner(model, settings, train, count)
        params = learner.train(np.ones(count, bool), np.random.default_rng(99)).params
        tried[rate] = Tried(leaks.perplexity(model, params, validation), settings, learner)
        return tried[rate].perplexity

    start = 3e-3 if model.lora_rank or chosen["mechanism"] == "none" else 3e-4
    walk_to_least(perplexity, (start,) if experiment.is_smoke() else RATES, start)
    return [tried[rate] for rate in sorted(tried)]


def contest(
    case: str, text: Corpus, model: LanguageModel, methods: list[Method], epochs: float
) -> Iterator[Row]:
    planted, others = np.split(leaks.secrets(np.random.default_rng(0), CANARIES + 511), [CANARIES])
    train, validation, test = (
        corpus.rows(model.tokenizer, part)
        for part in ([*text.private, *planted], text.validation, text.test)
    )
    everyone = np.ones(len(train.labels), bool)
    attacker = leaks.Attacker(model, train, test, len(text.test))

    def examine(params: Any) -> dict[str, float]:
        exposure = leaks.exposure(model, params, planted.tolist(), others.tolist()).mean()
        return {
            "perplexity": leaks.perplexity(model, params, test),
            "exposure": exposure,
        } | attacker.attack(params)

    yield {"case": case, "mechanism": "untuned"} | examine(model.init(jax.random.key(0)))
    for mechanism, target in methods:
        chosen = Settings(
            model="gpt",
            mechanism=mechanism,
            epsilon=target,
            max_norm=MAX_NORM if target else None,
            epochs=epochs,
        )
        batch_size = min(len(everyone) // 8, 256) if chosen.mechanism.adds_noise else 32
        tried = tune(chosen | {"batch_size": batch_size}, model, train, validation)
        _, settings, learner = min(tried, key=lambda one: one.perplexity)
        row: dict[str, Any] = {
            "case": case,
            "mechanism": mechanism,
            "target": target,
            "rate": settings["learning_rate"],
        }
        row["rates"] = tuple(one.settings["learning_rate"] for one in tried)
        row["validation_by_rate"] = tuple(one.perplexity for one in tried)
        row |= leaks.privacy(
            prepare(
                settings, Dataset(train, test, model.tokenizer.size, task=NextToken()), model=model
            )
        )
        for seed in range(corpus.size().seeds):
            started = time.perf_counter()
            params = learner.train(everyone, np.random.default_rng(seed)).params
            yield row | {"seconds": time.perf_counter() - started} | examine(params)


def paired(rows: list[Row]) -> Iterator[Row]:
    """DP-BloGS less DP-SGD at the same target, paired by seed."""
    found = {(row["case"], row["mechanism"], row.get("target")): row for row in rows}
    for (case, mechanism, target), blogs in found.items():
        if mechanism != "blogs":
            continue
        for name in ("perplexity", "membership_auc", "tokens_matched", "exposure", "seconds"):
            differences = np.subtract(
                blogs[name]["by_seed"], found[case, "dpsgd", target][name]["by_seed"]
            )
            p_value = float(stats.ttest_1samp(differences, 0).pvalue) if differences.std() else None
            shared = {"case": case, "target": target, "measure": name, "p_value": p_value}
            yield from (shared | {"blogs_less_dpsgd": difference} for difference in differences)


def main() -> None:
    text, epochs = corpus.gsm8k(), corpus.size().epochs
    model = corpus.pretrain(text)
    methods: list[Method] = [("none", None), ("dpsgd", 8.0), ("blogs", 8.0)]
    if experiment.is_smoke():
        contests = [("LoRA", text, corpus.with_adapters(model, 2), methods[1:], epochs)]
    elif STUDY.value == "range":
        methods[1:] = [(name, target) for name in ("dpsgd", "blogs") for target in (1.0, 3.0, 8.0)]
        contests = [(text.name, text, model, [*methods, ("blogs_gaussian", 8.0)], epochs)]
    else:
        whole, plays = corpus.gsm8k(10**6), corpus.shakespeare()
        contests = [
            (f"{text.name}, LoRA", text, corpus.with_adapters(model, 8), methods, epochs),
            (whole.name, whole, model, methods, epochs // 6),
            (plays.name, plays, corpus.pretrain(plays), methods, epochs // 2),
        ]
    rows = over_seeds((row for one in contests for row in contest(*one)), *KEYS)
    name = f"language_{STUDY.value}"
    experiment.write(name, rows, panels="case", labels=["mechanism", "target"], bars="perplexity")
    tests = over_seeds(paired(rows), "case", "target", "measure", "p_value")
    experiment.write(
        f"{name}_paired",
        tests,
        panels="measure",
        labels=["case", "target"],
        bars="blogs_less_dpsgd",
    )


if __name__ == "__main__":
    experiment.start(main)
