"""From clipped updates to the integers that secure aggregation adds up, and back."""

import numpy as np
from scipy import fft

from jaxdp.accounting.skellam import Grid
from jaxdp.federated.skellam_noise import skellams


class FixedPoint:
    """With no noise, and steps so large that no sum of `size` updates can wrap."""

    def __init__(self, max_norm: float, bits: int, size: int) -> None:
        self._scale = ((2 ** (bits - 1) - 1) // size - 1) / max_norm

    def encode(self, update: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return _round(self._scale * update, random)

    def decode(self, total: np.ndarray) -> np.ndarray:
        return total / self._scale


class Noised:
    """Scales, rotates and rounds an update, and adds a client's share of Skellam noise."""

    def __init__(self, max_norm: float, grid: Grid, random: np.random.Generator) -> None:
        self._grid, self._scale = grid, grid.clip_norm / max_norm
        # Public. The rotation spreads a large element out.
        self._signs = random.choice([-1.0, 1.0], grid.length)

    def encode(self, update: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return self.rounded(update, random) + skellams(
            random, self._grid.variance / self._grid.honest, len(update)
        )

    def rounded(self, update: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Guarantee: integers with a norm of at most the grid's sensitivity, whatever the update
        holds.
        """
        rotated = fft.dct(self._scale * self._signs * update, norm="ortho")
        norm = np.sqrt(np.square(rotated).sum())
        rotated = (
            rotated * (self._grid.clip_norm / max(norm, self._grid.clip_norm))
            if np.isfinite(norm)
            else 0 * self._signs
        )
        while np.square(integers := _round(rotated, random)).sum() > self._grid.sensitivity**2:
            continue
        return integers

    def decode(self, total: np.ndarray) -> np.ndarray:
        return self._signs * fft.idct(total.astype(float), norm="ortho") / self._scale


def _round(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Up or down at random, with no bias."""
    return np.floor(values + random.random(len(values))).astype(np.int64)
