"""Whitens a pretrained model's features by an affine map, which its exported head can absorb."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.plan.statistics import Noise

_LEAST_RIDGE = 0.1
# One over each release's share of the budget.
_MEAN_PARTS, _SIZE_PARTS, _COVARIANCE_PARTS = 4, 20, 1 / 0.7


class AffineWhitening(NamedTuple):
    """A typical example comes out with a mean square of about 1."""

    mean: jax.Array
    matrix: jax.Array

    def __call__(self, features: jax.Array) -> jax.Array:
        return (features - self.mean) @ self.matrix


def fit_affine(features: np.ndarray, count: int, reach: float, noise: Noise) -> AffineWhitening:
    """`count` and `reach`, about the largest norm of a row, are public. A row of zeros is a blank.

    Guarantee: all of it is one Gaussian mechanism. A row adds a vector of norm at most 1 to the
    first sum, at most 1 to the second, and to the third a matrix whose trace is at most 1.
    """
    rows = np.nan_to_num(np.asarray(features, np.float64)).clip(-1e30, 1e30)
    rows = rows[rows.any(axis=1)]
    inside = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), reach)
    mean = reach * noise.add(inside.sum(axis=0), _MEAN_PARTS) / count
    distances = np.linalg.norm(rows - mean, axis=1, keepdims=True)
    share = noise.add(np.minimum(distances / reach, 1).sum(), _SIZE_PARTS) / count
    directions = (rows - mean) / np.maximum(distances, 1e-30)
    covariance = noise.add(directions.T @ directions, _COVARIANCE_PARTS) / count
    values, vectors = np.linalg.eigh((covariance + covariance.T) / 2)
    # Noise alone makes eigenvalues up to this (Wigner).
    edge = noise.multiplier / count * math.sqrt(2 * len(values) * _COVARIANCE_PARTS)
    variances = np.maximum(values, 0) + max(edge, _LEAST_RIDGE / len(values))
    # The true eigenvalues add up to 1. Those below the edge are taken to be alike.
    clear = np.where(values > edge, values, 0)
    likely = np.where(values > edge, values, max(1 - clear.sum(), 0) / max((clear == 0).sum(), 1))
    size = reach * np.clip(share, 0.02, 1) * math.sqrt(np.mean(likely / variances))
    matrix = vectors / np.sqrt(variances) @ vectors.T / size
    return AffineWhitening(jnp.float32(mean), jnp.float32(matrix))
