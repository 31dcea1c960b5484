"""GNQ from its definition, in float64, one example at a time."""

import numpy as np


def others_of(rows, index, context=None):
    inside = np.ones(len(rows), bool) if context is None else np.array(context)
    inside[index] = False
    return rows[inside]


def exact(rows, ridge=1e-2, context=None):
    """gᵀ(Σ ggᵀ + λI)⁻¹g.

    The sum's eigenvectors come from an SVD, and the rest of the space has eigenvalue λ.
    """
    rows, scores = np.asarray(rows, np.float64), []
    for index, row in enumerate(rows):
        _, singular, directions = np.linalg.svd(
            np.vstack([others_of(rows, index, context), 0 * row]), False
        )
        along = directions @ row
        scores.append(
            np.sum(along**2 / (singular**2 + ridge))
            + np.sum((row - along @ directions) ** 2) / ridge
        )
    return np.array(scores)


def pseudo_inverse(rows, context=None):
    rows = np.asarray(rows, np.float64)
    sums = [
        others.T @ others
        for others in (others_of(rows, index, context) for index in range(len(rows)))
    ]
    return np.array(
        [row @ np.linalg.pinv(total, 1e-10) @ row for row, total in zip(rows, sums, strict=True)]
    )


def diagonal(rows, ridge=1e-2, context=None):
    squares = np.square(np.asarray(rows, np.float64))
    return np.array(
        [
            np.sum(row / (others_of(squares, i, context).sum(0) + ridge))
            for i, row in enumerate(squares)
        ]
    )
