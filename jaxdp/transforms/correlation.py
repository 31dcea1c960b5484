"""Turns independent normals Z into the rows of C⁻¹Z, one step at a time, for a Toeplitz strategy
C.
"""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp


class Banded(NamedTuple):
    """Remembers the last steps' noise, in a ring."""

    coefficients: tuple[float, ...]  # C's first column, as far as it is not zero

    @property
    def copies(self) -> int:
        return len(self.coefficients) - 1

    def step(
        self, normal: jax.Array, memory: jax.Array, count: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        lags = (count - 1 - jnp.arange(self.copies)) % self.copies
        noise = (
            normal - _combine(jnp.float32(self.coefficients[1:])[lags], memory)
        ) / self.coefficients[0]
        return noise, memory.at[count % self.copies].set(noise)


class Buffered(NamedTuple):
    """Remembers a few decaying sums of all past noise.

    C's first column is diagonal · (1, Σω, Σωθ, Σωθ², …).
    """

    diagonal: float
    weights: tuple[float, ...]  # ω
    decays: tuple[float, ...]  # θ

    @property
    def copies(self) -> int:
        return len(self.decays)

    def step(
        self, normal: jax.Array, memory: jax.Array, count: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        noise = normal - _combine(jnp.float32(self.weights), memory)
        return noise / self.diagonal, _column(jnp.float32(self.decays), memory) * memory + noise


Correlation: TypeAlias = Banded | Buffered


def marginal_stddevs(correlation: Correlation, steps: int) -> jax.Array:
    """Each step's, from the response to a single normal."""

    def respond(memory: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
        return correlation.step(jnp.float32(count == 0), memory, count)[::-1]

    response = jax.lax.scan(respond, jnp.zeros(correlation.copies, jnp.float32), jnp.arange(steps))[
        1
    ]
    return jnp.sqrt(jnp.square(response).cumsum())


def _combine(weights: jax.Array, memory: jax.Array) -> jax.Array:
    # This is no matrix product, which accelerators round.
    return (_column(weights, memory) * memory).sum(axis=0)


def _column(values: jax.Array, like: jax.Array) -> jax.Array:
    return values.reshape(-1, *[1] * (like.ndim - 1))
