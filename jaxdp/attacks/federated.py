"""What federated updates give away. Each attack takes only what its adversary sees."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from jaxdp.errors import InputError

_DEVIATIONS = 4  # above the rows that hold only noise


def recover_words(embedding_update: ArrayLike, *, noisy: bool = False) -> np.ndarray:
    """For each word, whether it seems to have been fed to the model, from a change to the input embedding.

    The change has the shape (words, width). It may be one client's update or a sum, as the server
    sees them, or the difference of two global models, as a client does. Only the rows of words
    that were fed in move. Give `noisy` if the others move too, by noise, weight decay or a tie to
    the output; it then picks the rows that stand out.

    Example:
        >>> recover_words([[0.0, 0.0], [0.3, -1e-30], [0.0, 0.0]]).tolist()
        [False, True, False]
    """
    change = np.asarray(embedding_update, float)
    if change.ndim != 2 or not change.size:
        raise InputError(f"The update has shape {change.shape}. Give the embedding's, with a row for each word.")
    norms = np.sqrt(np.square(change).sum(axis=1))
    if not noisy:
        return norms > 0
    return norms > np.median(norms) + _DEVIATIONS * stats.median_abs_deviation(norms, scale="normal")


def infer_property(seen: ArrayLike, with_property: ArrayLike, without_property: ArrayLike) -> np.ndarray:
    """A score for each row of `seen`, which is positive where its population seems to have a property.

    Rows are flattened updates or models. The other two arguments are the same, from the attacker's
    own runs on data with the property and without. The nearer of their means wins.
    """
    seen, having, lacking = (np.atleast_2d(np.asarray(rows, float)) for rows in (seen, with_property, without_property))
    if not seen.shape[1:] == having.shape[1:] == lacking.shape[1:] == seen.shape[-1:]:
        raise InputError(f"The shapes {seen.shape}, {having.shape} and {lacking.shape} differ. Flatten each to a row.")
    having, lacking = having.mean(axis=0), lacking.mean(axis=0)
    return (seen - (having + lacking) / 2) @ (having - lacking)
