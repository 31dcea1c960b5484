"""DP-SGD, written apart from the library's, with one of five faults that other libraries have
had.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

BUGS = (
    "no clipping",
    "clipping after the sum",
    "noise over the batch size",
    "reused key",
    "realised size",
)
NOISE = 3.7307  # the least for ε = 1 at δ = 1e-5, in one step
_BATCH_SIZE = 16


def dp_sgd(bug: str | None) -> Callable[[jax.Array], optax.GradientTransformation]:
    def clip(rows: jax.Array) -> jax.Array:
        return rows / jnp.maximum(1, jnp.linalg.norm(rows, axis=-1, keepdims=True))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[jax.Array, jax.Array]:
        total = (
            updates if bug in ("no clipping", "clipping after the sum") else clip(updates)
        ).sum(axis=0)
        total = clip(total) if bug == "clipping after the sum" else total
        next_key, noise_key = jax.random.split(state)
        scale = NOISE / _BATCH_SIZE if bug == "noise over the batch size" else NOISE
        total += scale * jax.random.normal(noise_key, total.shape)
        divisor = len(updates) if bug == "realised size" else _BATCH_SIZE
        return -total / divisor, state if bug == "reused key" else next_key

    return lambda key: optax.GradientTransformation(lambda _: key, update)
