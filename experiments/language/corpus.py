"""The text and the small pretrained GPT that the language experiments share.

A record is plain text, cut to a fixed length. For GSM8K it is the question and then the answer. The
small GPT's vocabulary and first weights come from public records, which no run treats as private.
"""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
from absl import flags

from common import experiment
from common.learner import build_learner
from jaxdp import InputError
from jaxdp.data import DataOptions, Split, read_records
from jaxdp.models import GPT, LanguageModel, Model, Tokenizer
from jaxdp.tasks import NextToken
from jaxdp.training import Settings

GSM8K = flags.DEFINE_string("gsm8k", None, "The folder of GSM8K's train.jsonl and test.jsonl.")


class Size(NamedTuple):
    length: int
    vocabulary: int
    width: int
    layers: int
    epochs: int
    seeds: int


SIZES = {
    "smoke": Size(32, 280, 16, 1, 1, 2),
    "cpu": Size(64, 1024, 64, 2, 6, 5),
    "paper": Size(256, 8192, 512, 8, 10, 5),
}


class Corpus(NamedTuple):
    name: str
    private: list[str]
    public: list[str]
    validation: list[str]
    test: list[str]


def size() -> Size:
    return SIZES[experiment.SIZE.value]


def gsm8k(count: int = 1000) -> Corpus:
    """The first `count` training records are private. The test file supplies the other parts."""
    if experiment.is_smoke():
        return _made_up()
    if GSM8K.value is None:
        raise InputError(
            "This experiment needs GSM8K. "
            "Give --gsm8k=FOLDER, from github.com/openai/grade-school-math."
        )
    train, test = (
        [
            "\n".join(map(str, pair))
            for pair in read_records(Path(GSM8K.value) / f"{name}.jsonl", DataOptions())
        ]
        for name in ("train", "test")
    )
    return Corpus(
        f"GSM8K, {len(train[:count]):,}", train[:count], test[:-500], test[-500:-300], test[-300:]
    )


def shakespeare() -> Corpus:
    if experiment.is_smoke():
        return _made_up()
    if experiment.SHAKESPEARE.value is None:
        raise InputError(
            "This experiment needs Tiny Shakespeare. "
            "Give --shakespeare=FILE, from karpathy/char-rnn."
        )
    speeches = read_records(Path(experiment.SHAKESPEARE.value), DataOptions(records="paragraphs"))
    mixed = [str(speeches[row]) for row in np.random.default_rng(0).permutation(len(speeches))]
    return Corpus(
        "Shakespeare, 2,000", mixed[:2000], mixed[2000:3500], mixed[-500:-300], mixed[-300:]
    )


def _made_up() -> Corpus:
    pairs = np.random.default_rng(0).integers(10**6, size=(160, 2))
    sums = [f"What is {a} plus {b}?\nIt is {a + b}, and not {a - b}." for a, b in pairs]
    return Corpus("made-up sums", sums[:64], sums[64:96], sums[96:128], sums[128:])


def rows(tokenizer: Tokenizer, records: list[str], length: int | None = None) -> Split:
    return Split(*tokenizer.rows(records, length or size().length)[:2])


def learn_tokenizer(corpus: Corpus) -> Tokenizer:
    found = tokenizers.Tokenizer(tokenizers.models.BPE())
    level = tokenizers.pre_tokenizers.ByteLevel
    found.pre_tokenizer = level(add_prefix_space=False)
    found.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size().vocabulary,
        special_tokens=["<end>"],
        initial_alphabet=level.alphabet(),
        show_progress=False,
    )
    found.train_from_iterator(corpus.public, trainer)
    return Tokenizer(
        lambda text: found.encode(text).ids, found.decode, found.get_vocab_size(), 0, 0
    )


def pretrain(corpus: Corpus, width: int | None = None) -> LanguageModel:
    tokenizer, count = learn_tokenizer(corpus), len(corpus.public)
    module = GPT(tokenizer.size, size().length, width or size().width, size().layers)
    settings = Settings(mechanism="none", batch_size=16, epochs=size().epochs)
    learner = build_learner(
        Model(module, task=NextToken()), settings, rows(tokenizer, corpus.public), count
    )
    weights = learner.train(np.ones(count, bool), np.random.default_rng(0)).params
    return LanguageModel(module, tokenizer=tokenizer, weights=weights, name="small GPT")


def with_adapters(model: LanguageModel, rank: int) -> LanguageModel:
    return dataclasses.replace(model, lora_rank=rank)
