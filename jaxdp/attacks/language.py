"""Attacks on language models (Carlini et al. 2019 and 2021)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxdp.attacks.metrics import checked_scores
from jaxdp.errors import InputError, require_count


class Extraction(NamedTuple):
    """For each record: the share of its hidden tokens that the model gave back in place, and
    whether that is enough.
    """

    matched: np.ndarray
    extracted: np.ndarray


def extract(
    complete: Callable[[list[list[int]], int], ArrayLike],
    records: Sequence[Sequence[int]],
    prefix_length: int,
    *,
    threshold: float = 0.98,
) -> Extraction:
    """Prefix extraction: shows the model the start of each record, and compares what follows with
    the rest.

    Args:
        complete: `complete(prefixes, count)` gives the next `count` tokens of each prefix.
        records: each record's tokens.
        prefix_length: how many of them the attacker knows.
        threshold: the share of the others that must match.

    Returns:
        For each record, the share of its other tokens that matched, and whether that met the
        threshold.

    Example:
        >>> count_on = lambda prefixes, n: [range(p[-1] + 1, p[-1] + 1 + n) for p in prefixes]
        >>> extract(count_on, [[1, 2, 3, 4], [5, 6, 7, 0]], 2).matched.tolist()
        [1.0, 0.5]
    """
    require_count(1, prefix_length=prefix_length)
    if not 0 < threshold <= 1:
        raise InputError(f"threshold={threshold} is out of range. Use a share above 0, up to 1.")
    hidden = [np.asarray(record[prefix_length:]) for record in records]
    if not hidden or not all(map(len, hidden)):
        raise InputError(
            f"prefix_length={prefix_length} leaves a record nothing to extract. "
            "Give only longer records."
        )
    count = max(map(len, hidden))
    completions = np.asarray(complete([list(record[:prefix_length]) for record in records], count))
    if completions.shape != (len(hidden), count):
        raise InputError(
            f"complete gave shape {completions.shape}. Give {count} new tokens for each prefix."
        )
    matched = np.array(
        [
            (found[: len(rest)] == rest).mean()
            for found, rest in zip(completions, hidden, strict=True)
        ]
    )
    return Extraction(matched, matched >= threshold)


def exposure(canary_losses: ArrayLike, other_losses: ArrayLike) -> np.ndarray:
    """Each canary's exposure in bits: log₂(n + 1) less the log₂ of its rank among n secrets that
    were not planted.

    Draw the others as the canaries were drawn. A secret that the model never saw scores 1.4 on
    average, and one that it prefers to all others scores log₂(n + 1), however much it does.

    Args:
        canary_losses: the model's loss on each secret that was planted.
        other_losses: its loss on each of the n that were not.

    Returns:
        Each canary's exposure.

    Example:
        >>> exposure([0.1, 9.0], [1, 2, 3, 4, 5, 6, 7]).tolist()
        [3.0, 0.0]
    """
    canaries, others = checked_scores(canary_losses=canary_losses, other_losses=other_losses)
    return np.log2((len(others) + 1) / (1 + np.searchsorted(np.sort(others), canaries, "right")))


def loss_against_reference(losses: ArrayLike, reference_losses: ArrayLike) -> np.ndarray:
    """Scores membership by how far each loss fell below that of a model which saw none of the
    records.

    Args:
        losses: the attacked model's loss on each record.
        reference_losses: the other model's, such as the pretrained one's.

    Returns:
        Each record's score. Higher means "in".

    Example:
        >>> jaxdp.attacks.loss_against_reference([1.0, 3.0], [4.0, 3.0]).tolist()
        [3.0, 0.0]
    """
    if np.shape(losses) != np.shape(reference_losses):
        raise InputError(
            "losses and reference_losses differ in shape. "
            "Give both models' losses on the same records."
        )
    return np.asarray(reference_losses, np.float64) - np.asarray(losses, np.float64)
