"""A table's features.

Each input is a position among its column's bins, and is split between the two nearest.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Bins:
    """A whole position gives a one-hot code, and a negative one gives nothing.

    Attributes:
        lengths: each input's number of bins. An input with none passes as it is. Those with a
            negative number are words, which all share one set of that many bins.
        heights: what each input's features are multiplied by.
    """

    lengths: tuple[int, ...]
    heights: tuple[float, ...]

    @property
    def width(self) -> int:
        shared = {-length for length in self.lengths if length < 0}
        return sum(max(length, 1) for length in self.lengths if length >= 0) + sum(shared)

    def __call__(self, positions: jax.Array) -> jax.Array:
        parts = []
        for length in sorted(set(self.lengths)):
            places = np.flatnonzero(np.array(self.lengths) == length)
            features = own = positions[..., places, None]
            if length:
                features = jnp.maximum(
                    1 - jnp.abs(own - np.arange(abs(length), dtype=np.float32)), 0
                )
            if length < 0:  # a long text must not take up the whole clip norm
                words = jnp.maximum((own >= 0).sum(axis=-2, dtype=jnp.float32), 1)
                parts.append(features.sum(axis=-2) * words**-0.25)
            else:
                features *= np.array(self.heights, np.float32)[places, None]
                parts.append(features.reshape(*positions.shape[:-1], -1))
        return jnp.concatenate(parts, axis=-1)
