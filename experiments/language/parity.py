"""Our logits beside those of transformers, and an export's perplexity there beside ours.

Needs [bench] and the Hub.

python experiments/language/parity.py --size=cpu --gsm8k=FOLDER
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import corpus
import jax
import leaks
import numpy as np
import peft
import torch
import transformers

import jaxdp
from common import experiment
from common.tables import Row
from jaxdp.data import Dataset, Split
from jaxdp.tasks import NextToken
from jaxdp.training import Settings, fit, prepare

# Each model, with the ranks to tune it at.
MODELS = {"distilbert/distilgpt2": (None, 8), "HuggingFaceTB/SmolLM2-135M": (8,)}
TOLERANCE = 1e-3


def their_logits(model: Any, split: Split) -> np.ndarray:
    with torch.no_grad():
        return np.asarray(model(torch.tensor(split.inputs).long()).logits)


def their_perplexity(model: Any, split: Split) -> float:
    logits = torch.tensor(their_logits(model, split)).flatten(0, 1)
    labels = torch.tensor(split.labels).flatten().long()
    return float(torch.nn.functional.cross_entropy(logits, labels, ignore_index=-1).exp())


def compare(name: str, rank: int | None, text: corpus.Corpus, folder: Path) -> Row:
    ours = jaxdp.load_language_model(name, lora_rank=rank)
    load = transformers.AutoModelForCausalLM.from_pretrained
    train = corpus.rows(ours.tokenizer, text.private[:16], 32)
    test = corpus.rows(ours.tokenizer, text.test[:4], 128)
    theirs, start = load(name, dtype=torch.float32), ours.init(jax.random.key(0))
    words = transformers.AutoTokenizer.from_pretrained(name)
    prompt = [ours.tokenizer.start, *ours.tokenizer.encode(text.test[0])[:20]]
    expected = theirs.generate(
        torch.tensor([prompt]), min_new_tokens=16, max_new_tokens=16, do_sample=False
    )[0, -16:]
    alike = [
        ours.tokenizer.encode(x) == words.encode(x, add_special_tokens=False) for x in text.test
    ]
    row = {
        "model": name,
        "lora_rank": rank,
        "share_tokenized_alike": float(np.mean(alike)),
        "same_completion": ours.complete(start, [prompt], 16)[0].tolist() == expected.tolist(),
        "logit_error": float(
            abs(
                jax.jit(ours.logits)(start, test.inputs, *ours.frozen) - their_logits(theirs, test)
            ).max()
        ),
        "untuned_perplexity": their_perplexity(theirs, test),
    }
    settings = Settings(model=f"hf:{name}", mechanism="none", epochs=1, lora_rank=rank)
    params = fit(
        prepare(
            settings, Dataset(train, test, ours.tokenizer.size, task=NextToken()), 0, model=ours
        )
    ).params
    ours.export(folder, params)
    row |= {
        "ours": leaks.perplexity(ours, params, test),
        "transformers": their_perplexity(load(folder / "model"), test),
    }
    return row | {
        "peft": rank
        and their_perplexity(peft.PeftModel.from_pretrained(theirs, folder / "adapter"), test)
    }


def main() -> None:
    rows, text = [], corpus.gsm8k()
    for name, ranks in MODELS.items():
        for rank in ranks:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(compare(name, rank, text, Path(folder)))
    experiment.write(
        "language_parity", rows, panels="model", labels=["lora_rank"], bars="logit_error"
    )
    for row in rows:
        errors = [
            abs(row[other] / row["ours"] - 1) for other in ("transformers", "peft") if row[other]
        ]
        if max(row["logit_error"], *errors) > TOLERANCE or not row["same_completion"]:
            sys.exit(f"{row['model']} differs from transformers.")


if __name__ == "__main__":
    experiment.start(main)
