"""Continues prompts with the likeliest tokens of any causal model."""

import itertools
from typing import Any

import jax
import numpy as np

from jaxdp.models.model import Model
from jaxdp.models.tokenizer import Tokenizer

_PROMPTS_AT_ONCE = 32


def continue_greedily(
    model: Model, params: Any, tokenizer: Tokenizer, length: int, prompts: list[str], count: int
) -> list[str]:
    """The model sees the last `length` tokens."""

    @jax.jit
    def following(params: Any, tokens: jax.Array, ends: jax.Array) -> jax.Array:
        return model.logits(params, tokens)[np.arange(len(ends)), ends].argmax(axis=-1)

    rows = [[tokenizer.start, *tokenizer.encode(prompt)] for prompt in prompts]
    size = min(len(prompts), _PROMPTS_AT_ONCE)
    for start, _ in itertools.product(range(0, len(rows), size), range(count)):
        tokens = np.zeros((size, length), np.int32)
        ends = np.zeros(size, np.int32)
        group = rows[start : start + size]
        for place, row in enumerate(group):
            ends[place] = min(len(row), length) - 1
            tokens[place, : ends[place] + 1] = row[-length:]
        for row, token in zip(group, following(params, tokens, ends).tolist(), strict=False):
            row.append(token)
    return [
        tokenizer.decode(list(itertools.takewhile(tokenizer.end.__ne__, row[-count:])))
        for row in rows
    ]
