"""Shamir's secret sharing, 16 bits at a time, modulo the prime 65,537."""

import math

import numpy as np

PRIME = 65_537
SHARE_BYTES = 34  # a share of a 32-byte secret: 16 numbers of 17 bits


def split(
    secrets: np.ndarray, holders: int, needed: int, random: np.random.Generator
) -> np.ndarray:
    """A share of the uint16 `secrets` for each holder.

    Any `needed` give them back, and fewer tell nothing.
    """
    coefficients = np.concatenate(
        [secrets.reshape(1, -1), random.integers(PRIME, size=(needed - 1, secrets.size))]
    )
    powers = [
        [pow(holder + 1, degree, PRIME) for degree in range(needed)] for holder in range(holders)
    ]
    return _product(powers, coefficients).reshape(holders, *secrets.shape)


def combine(holders: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The secrets, from the shares of those holders: Lagrange's interpolation at 0."""
    points = (holders + 1).tolist()
    weights = [
        math.prod(x * pow(x - point, -1, PRIME) for x in points if x != point) % PRIME
        for point in points
    ]
    return (
        _product(weights, shares.reshape(len(points), -1))
        .reshape(shares.shape[1:])
        .astype(np.uint16)
    )


def _product(left: list, right: np.ndarray) -> np.ndarray:
    # Exact, since the sums stay far below 2**53.
    return (np.asarray(left, float) @ right.astype(float) % PRIME).astype(np.int32)
