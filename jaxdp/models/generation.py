"""Continues sequences of tokens, one token at a time, with a cache of keys and values."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.errors import InputError, require_count, require_non_negative
from jaxdp.models.layers import Decoding

_ROWS, _LENGTH_STEP = 32, 16  # prompts are padded to a few shapes, since each is a compilation


def continue_tokens(
    module: Any,
    variables: dict[str, Any],
    prompts: Sequence[Sequence[int]],
    count: int,
    temperature: float = 0,
    key: jax.Array | None = None,
) -> np.ndarray:
    """The next `count` tokens of each prompt, (prompts, count): the likeliest, or with a
    `temperature`, samples.
    """
    require_count(1, count=count)
    require_non_negative(temperature=temperature)
    if temperature and key is None:
        raise InputError(
            f"temperature={temperature} samples at random. Pass key=jax.random.key(SEED)."
        )
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    if not lengths.size or not lengths.all() or lengths.max() + count - 1 > module.max_length:
        raise InputError(
            f"The prompts are empty, or {count:,} more tokens would pass the model's limit of "
            f"{module.max_length:,}. "
            "Give shorter prompts, or ask for fewer tokens."
        )
    rows = min(_ROWS, len(prompts))
    tokens = np.zeros(
        (-(-len(prompts) // rows), rows, -(-lengths.max() // _LENGTH_STEP) * _LENGTH_STEP), np.int32
    )
    for row, prompt in zip(tokens.reshape(-1, tokens.shape[-1]), prompts, strict=False):
        row[: len(prompt)] = prompt
    if tokens.min() < 0 or tokens.max() >= module.vocabulary:
        raise InputError(
            f"A prompt holds a token outside 0 to {module.vocabulary - 1}. "
            "Use this model's tokenizer."
        )
    keys = (
        jax.random.split(key, len(tokens))
        if temperature and key is not None
        else [None] * len(tokens)
    )
    parts = zip(tokens, np.resize(lengths, tokens.shape[:2]), keys, strict=True)
    return np.concatenate(
        [_continue(module, int(count), variables, temperature, *part) for part in parts]
    )[: len(prompts)]


@functools.partial(jax.jit, static_argnames=("module", "count"))
def _continue(
    module: Any,
    count: int,
    variables: Any,
    temperature: float,
    tokens: jax.Array,
    lengths: jax.Array,
    key: Any,
) -> jax.Array:
    def advance(
        cache: Any, tokens: jax.Array, positions: jax.Array, wanted: jax.Array, step: Any
    ) -> tuple[Any, Any]:
        logits, cache = module.apply(
            variables | cache, tokens, Decoding(positions, wanted, capacity), mutable="cache"
        )
        if key is None:
            return cache, logits.argmax(axis=-1)
        return cache, jax.random.categorical(jax.random.fold_in(key, step), logits / temperature)

    def next_token(carry: tuple[Any, jax.Array], step: jax.Array) -> tuple[Any, jax.Array]:
        # Each row writes at its own end, over the padding that it cached with its prompt.
        carry = advance(
            carry[0],
            carry[1][:, None],
            (lengths + step - 1)[:, None],
            jnp.zeros_like(lengths),
            step,
        )
        return carry, carry[1]

    capacity = tokens.shape[1] + count
    start = advance(
        {}, tokens, jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape), lengths - 1, 0
    )
    return jnp.concatenate(
        [start[1][None], jax.lax.scan(next_token, start, jnp.arange(1, count))[1]]
    ).T
