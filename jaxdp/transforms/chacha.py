"""The ChaCha20 block function (RFC 8439), for many blocks at once on the device."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

KEY_WORDS = 8
_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")


def chacha20(key: jax.Array, counters: jax.Array, nonce: jax.Array) -> jax.Array:
    """The 16 words of each counter's block, as (16, blocks), for a key of 8 words and a nonce of 3."""
    fixed = (jnp.broadcast_to(words[:, None], (len(words), len(counters))) for words in (_CONSTANTS, key, nonce))
    constants, keys, nonces = fixed
    start = constants, keys[:4], keys[4:], jnp.concatenate([counters[None], nonces])

    def double_round(_: int, rows: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return _shifted(_quarter_rounds(*_shifted(_quarter_rounds(*rows), -1)), 1)

    return jnp.concatenate(lax.fori_loop(0, 10, double_round, start)) + jnp.concatenate(start)


def _quarter_rounds(a: jax.Array, b: jax.Array, c: jax.Array, d: jax.Array) -> tuple[jax.Array, ...]:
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
