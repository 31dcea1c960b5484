"""Audits of one run, in which each of many canaries was included on the toss of its own fair
coin.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

from jaxdp.attacks.bounds import check_delta
from jaxdp.attacks.metrics import checked_scores
from jaxdp.errors import InputError, require_count, require_share

_MOST_EPSILON, _MOST_MU, _BISECTIONS = 64.0, 32.0, 24


class Guesses(NamedTuple):
    """How many canaries there were, how many the attacker made a guess about, and how many guesses
    were right.
    """

    canaries: int
    made: int
    correct: int


def guess_canaries(
    scores: ArrayLike, included: ArrayLike, *, num_in: int, num_out: int = 0
) -> Guesses:
    """Guesses which canaries were trained on, and counts the right guesses.

    Fix both counts before the run. The order of the canaries breaks ties, so it must not depend
    on `included`.

    Args:
        scores: the attack's score for each canary. Higher means "in".
        included: which canaries were really trained on.
        num_in: how many of the highest scores to guess "in".
        num_out: how many of the lowest to guess "out".

    Returns:
        The numbers of canaries, of guesses and of right ones, for `one_run_lower_bound`.

    Example:
        >>> jaxdp.attacks.guess_canaries([9, 5, 1], [True, False, False], num_in=2)
        Guesses(canaries=3, made=2, correct=1)
    """
    (values,), flags = checked_scores(scores=scores), np.asarray(included, bool).ravel()
    require_count(0, num_in=num_in, num_out=num_out)
    if values.shape != flags.shape or not 0 < num_in + num_out <= len(flags):
        raise InputError(
            f"There are {len(values):,} scores, {len(flags):,} canaries and "
            f"{num_in + num_out:,} guesses. "
            "Give one score for each canary, and from one guess up to one for each."
        )
    # In case the included ones come first all the same.
    mixed = np.random.default_rng(0).permutation(len(flags))
    ranked = flags[mixed][np.argsort(-values[mixed], kind="stable")]
    correct = ranked[: int(num_in)].sum() + (~ranked[len(flags) - int(num_out) :]).sum()
    return Guesses(len(flags), int(num_in + num_out), int(correct))


def one_run_lower_bound(guesses: Guesses, *, delta: float, confidence: float = 0.95) -> float:
    """An empirical lower bound on ε (Steinke, Nasr and Jagielski 2023).

    It assumes nothing of the mechanism.

    Guarantee: for an (ε, δ)-private run, the result exceeds ε with probability at most 1 −
    confidence.

    Args:
        guesses: from `guess_canaries`. Each canary must have been included by a fair coin of its
            own.
        delta: δ.
        confidence: the chance that the bound holds.

    Returns:
        The lower bound on ε.

    Example:
        >>> round(one_run_lower_bound(Guesses(canaries=1000, made=100, correct=75), delta=1e-4), 3)
        0.673
    """
    canaries, made, correct = _checked(guesses, delta, confidence)
    shortfalls = np.arange(1, correct + 1)

    def rejects(epsilon: float) -> bool:
        # No attack beats randomised response, but for δ's share, which can lift a count that fell
        # short.
        count = stats.binom(made, special.expit(epsilon))
        lift = (np.cumsum(count.pmf(correct - shortfalls)) / shortfalls).max(initial=0)
        return bool(count.sf(correct - 1) + 2 * canaries * delta * lift <= 1 - confidence)

    return _largest_rejected(rejects, _MOST_EPSILON)


def one_run_gaussian_estimate(guesses: Guesses, *, delta: float, confidence: float = 0.95) -> float:
    """The f-DP test (Mahloujifar, Melis and Chaudhuri 2024): the ε of the weakest Gaussian curve
    that it rejects.

    It is tighter than `one_run_lower_bound`, but refutes only a claim of Gaussian DP, such as
    full-batch DP-SGD's. For any other mechanism it is an estimate, and can exceed the true ε.

    Args:
        guesses, delta, confidence: as for `one_run_lower_bound`.

    Returns:
        The estimate of ε.

    Example:
        >>> guesses = Guesses(canaries=1000, made=100, correct=90)
        >>> bound = one_run_lower_bound(guesses, delta=1e-5)
        >>> one_run_gaussian_estimate(guesses, delta=1e-5) > bound
        True
    """
    canaries, made, correct = _checked(guesses, delta, confidence)
    require_share(delta=delta)

    def rejects(mu: float) -> bool:
        # Lower bounds on the mass of right and of wrong guesses, if `correct` were likely enough.
        right = (1 - confidence) * correct / canaries
        wrong = (1 - confidence) * (made - correct) / canaries
        for count in range(correct - 1, -1, -1):
            least_wrong = float(special.ndtr(special.ndtri(right) - mu))
            if least_wrong <= wrong or right + wrong > made / canaries:
                break
            right = min(right + count / (made - count) * (least_wrong - wrong), 1)
            wrong = least_wrong
        return right + wrong > made / canaries

    mu = _largest_rejected(rejects, _MOST_MU)

    def too_small(epsilon: float) -> bool:
        shift = epsilon / mu
        return (
            special.ndtr(mu / 2 - shift) - math.exp(epsilon + special.log_ndtr(-mu / 2 - shift))
            > delta
        )

    return _largest_rejected(too_small, _MOST_MU**2) if mu else 0.0


def _checked(guesses: Guesses, delta: float, confidence: float) -> tuple[int, int, int]:
    check_delta(delta)
    require_share(confidence=confidence)
    canaries, made, correct = guesses
    require_count(0, canaries=canaries, made=made, correct=correct)
    if not correct <= made <= canaries or not made:
        raise InputError(
            f"guesses={tuple(guesses)} cannot be. "
            "Give (canaries, made, correct), from most to fewest."
        )
    return int(canaries), int(made), int(correct)


def _largest_rejected(rejects: Callable[[float], bool], most: float) -> float:
    low, high = 0.0, most
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if rejects(middle) else (low, middle)
    return low
