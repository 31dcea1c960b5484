"""Threefry-2x32 (Salmon et al. 2011), JAX's own generator, unrolled so that it fuses.

It is not cryptographic.
"""

import jax
import numpy as np

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = np.uint32(0x1BD11BDA)


def threefry(key: jax.Array, first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With 20 rounds, of the counter (first, second)."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY)
    first, second = first + schedule[0], second + schedule[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            first += second
            second = (second << rotation | second >> (32 - rotation)) ^ first
        first += schedule[group % 3]
        second += schedule[(group + 1) % 3] + group
    return first, second
