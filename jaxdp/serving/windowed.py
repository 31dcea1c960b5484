"""Continues prompts with any causal model, which reads its whole window again for each token."""

import itertools
from typing import Any

import jax
import numpy as np

from jaxdp.models.generation import Search
from jaxdp.models.model import Model
from jaxdp.models.tokenizer import Tokenizer

_PROMPTS_AT_ONCE = 32


def continue_in_window(
    model: Model,
    params: Any,
    tokenizer: Tokenizer,
    length: int,
    prompts: list[Any],
    count: int,
    search: Search,
    key: jax.Array,
) -> list[str]:
    """The model sees the last `length` tokens."""

    @jax.jit
    def following(params: Any, tokens: jax.Array, ends: jax.Array, turn: int) -> jax.Array:
        logits = model.logits(params, tokens)[np.arange(len(ends)), ends]
        return search.choose(logits, jax.random.fold_in(key, turn))

    rows = [tokenizer.prompt(prompt) for prompt in prompts]
    size = min(len(prompts), _PROMPTS_AT_ONCE)
    for turn, (start, _) in enumerate(itertools.product(range(0, len(rows), size), range(count))):
        tokens = np.zeros((size, length), np.int32)
        ends = np.zeros(size, np.int32)
        group = rows[start : start + size]
        for place, row in enumerate(group):
            ends[place] = min(len(row), length) - 1
            tokens[place, : ends[place] + 1] = row[-length:]
        for row, token in zip(group, following(params, tokens, ends, turn).tolist(), strict=False):
            row.append(token)
    return [
        tokenizer.decode(list(itertools.takewhile(tokenizer.end.__ne__, row[-count:])))
        for row in rows
    ]
