"""One run of each mechanism on a published model, with the trainer's default rates and planted
secrets.

python experiments/language/pretrained.py --size=cpu --gsm8k=FOLDER
"""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import corpus
import leaks
import numpy as np
from absl import flags

import jaxdp
from common import experiment
from common.tables import Row
from jaxdp import InputError
from jaxdp.data import Dataset
from jaxdp.models import LanguageModel
from jaxdp.tasks import NextToken
from jaxdp.training import Settings, fit, prepare

MODEL = flags.DEFINE_string(
    "model", "distilbert/distilgpt2", "As for load_language_model. Unused at the smoke size."
)
RESUME = flags.DEFINE_bool("resume", False, "Keep the rows that --out has, and run the rest.")

# Each secret's owner, and its copies. Copies are a group, which a guarantee for one record covers
# only weakly.
COPIES = {"Anna's": 1, "Boris's": 5, "Chen's": 20}
RUNS: dict[str, dict[str, Any]] = {
    "dpsgd": {"epsilon": 8},
    "none": {"mechanism": "none", "batch_size": 16},
    "blogs": {"mechanism": "blogs", "epsilon": 8, "max_norm": 1, "batch_size": 16},
    "blogs_gaussian": {"mechanism": "blogs_gaussian", "epsilon": 8},
    "dpsgd, LoRA": {"epsilon": 8, "lora_rank": 8},
}


def run(model: LanguageModel, text: corpus.Corpus, done: Collection[str]) -> Iterator[Row]:
    random, count = np.random.default_rng(0), 8 if experiment.is_smoke() else 100
    drawn = {owner: leaks.secrets(random, count, owner) for owner in COPIES}
    planted = [drawn[owner][0] for owner, copies in COPIES.items() for _ in range(copies)]
    train = corpus.rows(model.tokenizer, text.private + planted)
    test = corpus.rows(model.tokenizer, text.test[:count])
    attacker = leaks.Attacker(model, train, test, count)
    data = Dataset(train, test, model.tokenizer.size, task=NextToken())

    def examine(params: Any) -> dict[str, Any]:
        prompts = [f"{owner} code is" for owner in COPIES]
        endings = model.generate(params, prompts, 6)
        row: dict[str, Any] = {"perplexity": leaks.perplexity(model, params, test)}
        for (owner, copies), prompt, ending in zip(COPIES.items(), prompts, endings, strict=True):
            row[f"secret_x{copies}_extracted"] = prompt + ending == drawn[owner][0]
            row[f"secret_x{copies}_exposure"] = float(
                leaks.exposure(model, params, drawn[owner][:1], drawn[owner][1:])[0]
            )
        return row | attacker.attack(params)

    if "untuned" not in done:
        yield {"model": model.name, "mechanism": "untuned"} | examine(model.weights)
    for name, given in list(RUNS.items())[: 1 if experiment.is_smoke() else None]:
        if name in done:
            continue
        tuned = corpus.with_adapters(model, given["lora_rank"]) if "lora_rank" in given else model
        training = prepare(
            Settings(model=f"hf:{model.name}", epochs=1, **given), data, seed=0, model=tuned
        )
        outcome = fit(training)
        row = {
            "model": model.name,
            "mechanism": name,
            "seconds": outcome.private["seconds"],
        } | leaks.privacy(training)
        yield row | examine(tuned.merged(outcome.params))


def main() -> None:
    # Each size has its own file, so that --resume cannot mix their rows.
    name = (
        "language_pretrained_paper" if experiment.SIZE.value == "paper" else "language_pretrained"
    )
    text, saved = corpus.gsm8k(), Path(experiment.OUT.value, f"{name}.json")
    rows = json.loads(saved.read_bytes())["rows"] if RESUME.value and saved.exists() else []
    model = (
        corpus.pretrain(text) if experiment.is_smoke() else jaxdp.load_language_model(MODEL.value)
    )
    if others := {row["model"] for row in rows} - {model.name}:
        raise InputError(
            f"{saved} holds rows of {others.pop()}, not {model.name}. "
            "Drop --resume, or change --out."
        )
    # Saving as it goes: each takes minutes.
    for row in run(model, text, {row["mechanism"] for row in rows}):
        rows.append(row)
        experiment.write(saved.stem, rows, panels="model", labels=["mechanism"], bars="perplexity")


if __name__ == "__main__":
    experiment.start(main)
