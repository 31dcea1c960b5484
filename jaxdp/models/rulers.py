"""A table's features: each input is a position on a ruler, and lights the two marks beside it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Rulers:
    """A whole position gives a one-hot code. An input whose ruler has no marks passes as it is."""

    lengths: tuple[int, ...]

    @property
    def width(self) -> int:
        return sum(max(length, 1) for length in self.lengths)

    def __call__(self, positions: jax.Array) -> jax.Array:
        parts = []
        for length in sorted(set(self.lengths)):
            own = positions[..., np.flatnonzero(np.array(self.lengths) == length), None]
            marks = jnp.maximum(1 - jnp.abs(own - np.arange(length, dtype=np.float32)), 0) if length else own
            parts.append(marks.reshape(*positions.shape[:-1], -1))
        return jnp.concatenate(parts, axis=-1)
