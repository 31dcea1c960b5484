"""The defence: drop the most exposed examples, and train again. It gives no formal guarantee."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxdp.errors import InputError, require_count, spelt


class Defended(NamedTuple):
    """The last model, the first, and what became of each example.

    Attributes:
        model: trained on the kept examples.
        undefended: trained on all of them.
        dropped_in: the round, from 1, that dropped each example; 0 for a kept one.
        scores: each example's score in the first run.
    """

    model: Any
    undefended: Any
    dropped_in: np.ndarray
    scores: np.ndarray

    @property
    def kept(self) -> np.ndarray:
        return self.dropped_in == 0


def defend(
    train: Callable[[np.ndarray], tuple[Any, ArrayLike]],
    num_examples: int,
    *,
    fraction: float = 0.1,
    rounds: int = 1,
    labels: ArrayLike | None = None,
    retrain: Callable[[np.ndarray], Any] | None = None,
) -> Defended:
    """Trains, drops the highest-scoring `fraction` of the examples, and trains again.

    The choice depends on raw scores, so it voids DP-SGD's guarantee for the model that follows.

    Args:
        train: from the (N,) booleans that mark the rows to use, to `(model, scores)`. It trains
            from scratch, and gives N scores, such as `tracked_gnq(state).totals`. Unused rows' are
            ignored.
        num_examples: N.
        fraction: the share to drop, over all rounds.
        rounds: how many times to score, drop an equal part, and train again.
        labels: each example's class, (N,). If given, every class loses the same share.
        retrain: from the same booleans to a model. It makes the last run cheaper, which needs no
            scores.

    Returns:
        The last model, the first one, the round in which each row was dropped, and the first
        scores.

    Example:
        >>> defend(lambda kept: (None, [5, 9, 1, 7]), 4, fraction=0.5, rounds=2).dropped_in.tolist()
        [0, 1, 0, 2]
    """
    check_defence(num_examples, fraction, rounds)
    if labels is not None and np.shape(labels) != (num_examples,):
        raise InputError(
            f"labels has shape {np.shape(labels)}. Give one class per example: ({num_examples},)."
        )
    groups = np.unique(
        np.zeros(num_examples) if labels is None else np.asarray(labels), return_inverse=True
    )[1]
    sizes = np.bincount(groups)
    dropped_in = np.zeros(num_examples, int)
    total = round(fraction * num_examples)
    quotas = _apportion(total, sizes)
    # The classes' turns to give up an example, interleaved so that each round takes its share of
    # each.
    turns = np.repeat(np.arange(len(sizes)), quotas)
    turns = turns[np.argsort((_places(quotas) + 0.5) / quotas[turns], kind="stable")]
    for number in range(1, int(rounds) + 1):
        kept = dropped_in == 0
        model, found = train(kept.copy())
        scores = np.asarray(found, np.float64)
        if scores.shape != kept.shape or np.isnan(scores[kept]).any():
            raise InputError(
                f"train gave NaN, or scores of shape {scores.shape}. "
                f"Give a number for all {len(kept)}."
            )
        if number == 1:
            undefended, first_scores = model, scores
        # Rows dropped earlier lead their class, and count toward its quota.
        order = np.lexsort((np.where(kept, -scores, 0), kept, groups))
        so_far = np.bincount(turns[: total * number // int(rounds)], minlength=len(sizes))
        due = order[_places(sizes) < so_far[groups[order]]]
        dropped_in[due[kept[due]]] = number
    kept = dropped_in == 0
    return Defended(
        retrain(kept) if retrain else train(kept)[0], undefended, dropped_in, first_scores
    )


def check_defence(num_examples: int, fraction: float, rounds: int) -> None:
    require_count(1, num_examples=num_examples, rounds=rounds)
    if not (0 < fraction < 1 and 0 < round(fraction * num_examples) < num_examples):
        raise InputError(
            f"{spelt('fraction')}={fraction} drops none or all of the {num_examples:,} examples. "
            "Use a share between 0 and 1, such as 0.1 for a tenth."
        )
    if rounds > (count := round(fraction * num_examples)):
        raise InputError(
            f"{spelt('rounds')}={rounds} exceeds the {count:,} examples to drop. "
            f"Use at most {count}."
        )


def _places(sizes: np.ndarray) -> np.ndarray:
    """Each item's place in its group, for groups of `sizes` laid end to end."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def _apportion(total: int, sizes: np.ndarray) -> np.ndarray:
    """Splits `total` in proportion to `sizes`, by largest remainder.

    No class is emptied while another can give.
    """
    quotas, remainders = np.divmod(total * sizes, sizes.sum())
    quotas[np.lexsort((-remainders, quotas + 1 == sizes))[: total - quotas.sum()]] += 1
    return quotas
