"""The ChaCha block function (RFC 8439), for many blocks at once on the device."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

KEY_WORDS = 8
_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
_COLUMNS = ((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15))
_DIAGONALS = ((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14))


def chacha(key: jax.Array, counters: jax.Array, nonce: jax.Array, rounds: int) -> jax.Array:
    """The 16 words of each counter's block, as (16, blocks), for a key of 8 words and a nonce of 3.

    It is a loop, which compiles at once and runs slowly.
    """
    fixed = (
        jnp.broadcast_to(words[:, None], (len(words), len(counters)))
        for words in (_CONSTANTS, key, nonce)
    )
    constants, keys, nonces = fixed
    start = constants, keys[:4], keys[4:], jnp.concatenate([counters[None], nonces])

    def double_round(_: int, rows: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return _shifted(_quarter_round(*_shifted(_quarter_round(*rows), -1)), 1)

    return jnp.concatenate(lax.fori_loop(0, rounds // 2, double_round, start)) + jnp.concatenate(
        start
    )


def chacha_unrolled(
    key: jax.Array, counters: jax.Array, nonce: Iterable[ArrayLike], rounds: int
) -> list[jax.Array]:
    """The same words, each in the counters' shape. It is elementwise, so it fuses and shards."""
    constants, keys, nonces = (
        [jnp.full(counters.shape, word) for word in part] for part in (_CONSTANTS, key, nonce)
    )
    start = [*constants, *keys, counters, *nonces]
    words = dict(enumerate(start))
    for places in (_COLUMNS + _DIAGONALS) * (rounds // 2):
        words |= zip(places, _quarter_round(*(words[place] for place in places)), strict=True)
    return [words[place] + first for place, first in enumerate(start)]


def _quarter_round(a: jax.Array, b: jax.Array, c: jax.Array, d: jax.Array) -> tuple[jax.Array, ...]:
    for first, second in (16, 12), (8, 7):
        a += b
        d = _rotated(d ^ a, first)
        c += d
        b = _rotated(b ^ c, second)
    return a, b, c, d


def _rotated(words: jax.Array, bits: int) -> jax.Array:
    return words << bits | words >> (32 - bits)


def _shifted(rows: tuple[jax.Array, ...], direction: int) -> tuple[jax.Array, ...]:
    """Turns the state's diagonals into its columns, or back."""
    return tuple(jnp.roll(row, direction * place, axis=0) for place, row in enumerate(rows))
