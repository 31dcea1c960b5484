"""What federated updates give away. Each attack takes only what its adversary sees."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from jaxdp.errors import InputError

_DEVIATIONS = 4  # above the rows that hold only noise


def recover_words(embedding_update: ArrayLike, *, noisy: bool = False) -> np.ndarray:
    """Guesses which words were fed to a model, from a change to its input embedding.

    Only the rows of words that were fed in move.

    Args:
        embedding_update: (words, width). It may be one client's update or a sum, as the server sees
            them, or the difference of two global models, as a client does.
        noisy: whether the other rows move too, by noise, weight decay or a tie to the output. The
            attack then picks the rows that stand out.

    Returns:
        For each word, whether it seems to have been fed in.

    Example:
        >>> recover_words([[0.0, 0.0], [0.3, -1e-30], [0.0, 0.0]]).tolist()
        [False, True, False]
    """
    change = np.asarray(embedding_update, float)
    if change.ndim != 2 or not change.size:
        raise InputError(
            f"The update has shape {change.shape}. Give the embedding's, with a row for each word."
        )
    norms = np.sqrt(np.square(change).sum(axis=1))
    if not noisy:
        return norms > 0
    return norms > np.median(norms) + _DEVIATIONS * stats.median_abs_deviation(
        norms, scale="normal"
    )


def infer_property(
    seen: ArrayLike, with_property: ArrayLike, without_property: ArrayLike
) -> np.ndarray:
    """Guesses whether the data behind an update or a model has a property, by the nearer mean.

    Args:
        seen: the flattened updates or models to judge, one in each row.
        with_property, without_property: the same, from the attacker's own runs on data with the
            property and without.

    Returns:
        A score for each row of `seen`, which is positive where it seems to have the property.

    Example:
        >>> jaxdp.attacks.infer_property([[0.9], [0.2]], [[1.0]], [[0.0]]).round(1).tolist()
        [0.4, -0.3]
    """
    seen, having, lacking = (
        np.atleast_2d(np.asarray(rows, float)) for rows in (seen, with_property, without_property)
    )
    if not seen.shape[1:] == having.shape[1:] == lacking.shape[1:] == seen.shape[-1:]:
        raise InputError(
            f"The shapes {seen.shape}, {having.shape} and {lacking.shape} differ. "
            "Flatten each to a row."
        )
    having, lacking = having.mean(axis=0), lacking.mean(axis=0)
    return (seen - (having + lacking) / 2) @ (having - lacking)
