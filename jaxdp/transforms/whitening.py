"""Centres and decorrelates features by noisy statistics, so that the noise on gradients drowns
fewer directions.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdp.errors import InputError
from jaxdp.transforms.host_noise import add_normals

MOST_CHANNELS = 4096
_MEAN_SHARE = 0.2  # of the statistics' budget. The covariance has the rest.
_LEAST_RIDGE, _ELEMENTS_AT_ONCE = 0.1, 2**18


class Whitening(NamedTuple):
    """Call it on one example's features, or on a batch. Each comes out with a mean square of 1."""

    mean: jax.Array  # of the examples, once each has norm 1
    matrix: jax.Array  # over the last axis

    def __call__(self, features: ArrayLike) -> jax.Array:
        def unit(x: jax.Array) -> jax.Array:
            squares = jnp.square(x).sum(tuple(range(-self.mean.ndim, 0)), keepdims=True)
            return x * jax.lax.rsqrt(jnp.where(squares > 0, squares, 1))

        return unit(
            (unit(jnp.asarray(features, jnp.float32)) - self.mean) @ self.matrix
        ) * math.sqrt(self.mean.size)


class Moments(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray


def check_channels(shape: tuple[int, ...]) -> None:
    if not shape or not 2 <= shape[-1] <= MOST_CHANNELS:
        raise InputError(
            f"Cannot whiten features of shape {shape}. "
            f"Give 2 to {MOST_CHANNELS} on the last axis, or do without."
        )


def noisy_moments(
    features: Any, count: int, noise_multiplier: float, random: np.random.Generator
) -> Moments:
    """The unit rows' mean, and the last axis's covariance once the rows are centred and of norm 1
    again.

    Guarantee: for the public `count`, the two together are one Gaussian mechanism at
    `noise_multiplier`. A row adds a unit vector to one sum, and to the other a matrix whose trace
    of 1 bounds its norm. A row of zeros is a blank, and adds nothing to either.
    """

    def released(total: np.ndarray, share: float) -> np.ndarray:
        return add_normals(total, noise_multiplier / math.sqrt(share), random) / count

    mean = released(
        np.sum([_unit(rows).sum(axis=0) for rows in _chunks(features)], axis=0), _MEAN_SHARE
    )
    total = np.zeros((mean.shape[-1],) * 2)
    for rows in _chunks(features):
        unit = _unit(rows)
        is_real = unit.any(axis=tuple(range(1, unit.ndim)), keepdims=True)
        vectors = _unit((unit - mean) * is_real).reshape(-1, len(total))
        total += vectors.T @ vectors
    covariance = released(total, 1 - _MEAN_SHARE)
    return Moments(mean, (covariance + covariance.T) / 2)


def fit_whitening(
    features: Any, noise_multiplier: float, random: np.random.Generator, count: int | None = None
) -> Whitening:
    """`count` is the public divisor, by default the number of rows."""
    count = count or len(features)
    check_channels(np.shape(features)[1:])
    mean, covariance = noisy_moments(features, count, noise_multiplier, random)
    values, vectors = np.linalg.eigh(covariance)
    # Noise alone makes eigenvalues up to this (Wigner), and a direction under it is not worth
    # stretching.
    edge = noise_multiplier / count * math.sqrt(2 * len(values) / (1 - _MEAN_SHARE))
    scales = (np.maximum(values, 0) + max(edge, _LEAST_RIDGE / len(values))) ** -0.5
    return Whitening(jnp.float32(mean), jnp.float32(vectors * scales @ vectors.T))


def _chunks(features: Any) -> Iterator[np.ndarray]:
    """In float64, whose rounding is far below the noise."""
    rows = max(
        1,
        _ELEMENTS_AT_ONCE // math.prod(features.shape[1:]),
        features.shape[-1] * (features.ndim == 2),
    )
    return (
        np.asarray(features[start : start + rows], np.float64)
        for start in range(0, len(features), rows)
    )


def _unit(rows: np.ndarray) -> np.ndarray:
    """Rows of norm 1. One that is tiny, huge or not finite becomes 0."""
    flat = rows.reshape(len(rows), -1)
    with np.errstate(all="ignore"):
        norms = np.sqrt(np.einsum("ij,ij->i", flat, flat))
        unit = flat / norms[:, None]
    unit[~((norms > 1e-100) & (norms < np.inf))] = 0
    return unit.reshape(rows.shape)
