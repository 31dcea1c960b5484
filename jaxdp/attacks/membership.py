"""Membership inference. Each attack gives every example a score, and higher means "was trained on".

LiRA and RMIA take a statistic of N examples under the `target` model, (N,), the same under M
`shadows`, (M, N), and `members`, (M, N), which says what each shadow was trained on.
"""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from jaxdp.errors import InputError, require_positive
from jaxdp.tasks.losses import label_log_odds

_ENOUGH_FOR_OWN_SPREAD = 64  # shadow models (Carlini et al. 2022)


def log_odds(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """log(p / (1 − p)) for the probability p of each integer label: LiRA's and RMIA's statistic.

    Unlike the loss, it keeps its digits when the model is sure.

    Args:
        logits: (..., classes).
        labels: integers, (...).

    Returns:
        The log odds, shaped like `labels`.

    Example:
        >>> float(jaxdp.attacks.log_odds(jnp.array([90.0, 10.0]), jnp.array(0)))
        80.0
    """
    logits = jnp.asarray(logits)
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    if logits.ndim == 0 or logits.shape[-1] < 2 or logits.shape[:-1] != jnp.shape(labels):
        raise InputError(
            f"logits has shape {logits.shape} and labels {jnp.shape(labels)}. "
            "Give two or more logits, and one integer label, for each example."
        )
    return label_log_odds(logits, labels)


def loss_threshold(losses: ArrayLike) -> np.ndarray:
    """Yeom et al. (2018): the lower an example's loss, the likelier it was trained on.

    Args:
        losses: the attacked model's loss on each example.

    Returns:
        Each example's score. Higher means "in".

    Example:
        >>> jaxdp.attacks.loss_threshold([0.5, 2.0]).tolist()
        [-0.5, -2.0]
    """
    return -np.asarray(losses, np.float64)


def lira(
    target: ArrayLike,
    shadows: ArrayLike,
    members: ArrayLike,
    *,
    online: bool = True,
    pooled: bool | None = None,
) -> np.ndarray:
    """The likelihood ratio attack (Carlini et al. 2022), on a roughly normal statistic such as
    `log_odds`.

    Args:
        target: the attacked model's statistic for each example, (N,).
        shadows: the same for each of S shadow models, (S, N).
        members: which examples each shadow model was trained on, (S, N).
        online: if True, the log of the ratio of two normals, fitted to the shadows that did and did
            not train on the example. If False, its distance above the latter, in standard
            deviations.
        pooled: whether all examples share one spread. By default they do under 64 shadows.

    Returns:
        Each example's score, (N,). Higher means "in".

    Example:
        >>> members = np.arange(8)[:, None] % 2 == np.array([[0, 1]])
        >>> shadows = 5 * members + np.random.default_rng(0).normal(size=(8, 2))
        >>> (jaxdp.attacks.lira([5.0, 0.0], shadows, members) > 0).tolist()
        [True, False]
    """
    target, shadows, members = _checked(target, shadows, members, 2, online)
    pooled = len(shadows) < _ENOUGH_FOR_OWN_SPREAD if pooled is None else pooled
    mean_out, spread_out = _fit_normal(shadows, ~members, pooled)
    above = (target - mean_out) / spread_out
    if not online:
        return above
    mean_in, spread_in = _fit_normal(shadows, members, pooled)
    return (above**2 - ((target - mean_in) / spread_in) ** 2) / 2 + np.log(spread_out / spread_in)


def lira_success(
    shadows: ArrayLike, members: ArrayLike, *, pooled: bool | None = None
) -> np.ndarray:
    """Estimates each example's risk, by attacking each shadow model in turn with the others.

    Args:
        shadows, members, pooled: as for `lira`.

    Returns:
        Online LiRA's balanced accuracy on each example, (N,).

    Example:
        >>> members = np.arange(8)[:, None] % 2 == np.array([[0, 1]])
        >>> shadows = 50 * members + np.random.default_rng(0).normal(size=(8, 2))
        >>> jaxdp.attacks.lira_success(shadows, members).tolist()
        [1.0, 1.0]
    """
    _, shadows, members = _checked(np.zeros(np.shape(shadows)[1:]), shadows, members, 3, True)
    pooled = len(shadows) < _ENOUGH_FOR_OWN_SPREAD if pooled is None else pooled
    guesses = np.array(
        [
            lira(target, np.delete(shadows, index, 0), np.delete(members, index, 0), pooled=pooled)
            > 0
            for index, target in enumerate(shadows)
        ]
    )
    return (guesses.mean(axis=0, where=members) + 1 - guesses.mean(axis=0, where=~members)) / 2


def rmia(
    target: ArrayLike,
    shadows: ArrayLike,
    members: ArrayLike,
    *,
    online: bool = True,
    population: ArrayLike | None = None,
    gamma: float = 1.0,
    slope: float = 0.3,
) -> np.ndarray:
    """RMIA (Zarifzadeh et al. 2024), on `log_odds`. It needs few shadows.

    An example's ratio is its probability under the target over its mean probability under the
    shadows. Its score is the share of the population whose ratio it exceeds `gamma` times over.

    Args:
        target, shadows, members: as for `lira`.
        online: if False, shadows that trained on an example are ignored, and its probability as a
            member is taken to be `slope · p + 1 − slope`, from its probability p as a non-member.
        population: which examples to compare with, (N,), ideally known non-members. By default all.
        gamma: the paper's γ.
        slope: the paper's a.

    Returns:
        Each example's score, (N,), from 0 to 1. Higher means "in".

    Example:
        >>> members = np.array([[True, False], [False, True]])
        >>> scores = jaxdp.attacks.rmia([3.0, 0.0], 3.0 * members, members)
        >>> bool(scores[0] > scores[1])
        True
    """
    target, shadows, members = _checked(target, shadows, members, 1, online)
    require_positive(gamma=gamma)
    if not 0 <= slope <= 1:
        raise InputError(f"slope={slope} is out of range. Use a number from 0 to 1.")
    population = np.ones(len(target), bool) if population is None else np.asarray(population)
    if population.shape != target.shape or population.dtype != bool or not population.any():
        raise InputError(
            f"population must be {len(target):,} booleans, one per example, and at least one True."
        )
    probabilities = special.expit(shadows)
    outside = probabilities.mean(axis=0, where=~members)
    inside = probabilities.mean(axis=0, where=members) if online else slope * outside + 1 - slope
    ratios = special.log_expit(target) - np.log(
        np.maximum((inside + outside) / 2, np.finfo(float).tiny)
    )
    return (
        np.searchsorted(np.sort(ratios[population]), ratios - np.log(gamma), "right")
        / population.sum()
    )


def _fit_normal(
    shadows: np.ndarray, chosen: np.ndarray, pooled: bool
) -> tuple[np.ndarray, np.ndarray]:
    mean = shadows.mean(axis=0, where=chosen)
    squares, freedom = np.square(shadows - mean).sum(axis=0, where=chosen), chosen.sum(axis=0) - 1
    variance = squares.sum() / freedom.sum() if pooled else squares / freedom
    return mean, np.sqrt(np.maximum(variance, 1e-60))  # a statistic may be constant


def _checked(
    target: ArrayLike, shadows: ArrayLike, members: ArrayLike, least: int, online: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    target = np.asarray(target, float)
    shadows = np.asarray(shadows, float)
    members = np.asarray(members, bool)
    if shadows.ndim != 2 or members.shape != shadows.shape or target.shape != shadows.shape[1:]:
        raise InputError(
            f"target, shadows and members have shapes {target.shape}, {shadows.shape} and "
            f"{members.shape}. "
            "Give (N,), (M, N) and (M, N), for N examples and M shadow models."
        )
    if not (np.isfinite(target).all() and np.isfinite(shadows).all()):
        raise InputError(
            "Some statistics are not finite. Use log_odds, and leave out models that diverged."
        )
    for side, word in ((~members, "left out of"), (members, "used by"))[: 1 + online]:
        if (short := side.sum(axis=0) < least).any():
            raise InputError(
                f"Example {short.argmax()} was {word} fewer than {least} shadow models. "
                "Train more of them, or attack only the examples whose membership varies."
            )
    return target, shadows, members
