"""Shadow models: the attacker's own models, trained on known halves of the examples in question."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from jaxdp.devices.mesh import row_axes
from jaxdp.errors import InputError, require_count
from jaxdp.gradients.analysis import Loss
from jaxdp.studies.arguments import on_device, row_flags, seeded
from jaxdp.training.learner import Learner, Report, Statistic, measure

MOST_SHADOWS = 4096


class Shadows(NamedTuple):
    """Each shadow model's statistic for each example in question, and whether it trained on it: (M, N)."""

    statistics: np.ndarray
    members: np.ndarray


def train_shadows(
    loss: Loss,
    optimizer: optax.GradientTransformation,
    init: Callable[[jax.Array], Any],
    data: Any,
    statistic: Statistic,
    *,
    num_shadows: int,
    batch_size: int,
    epochs: float,
    known: ArrayLike | None = None,
    seed: int | None = None,
) -> Shadows:
    """Trains models on random halves of `data`, for `attacks.lira(target, *shadows)` and `attacks.rmia`.

    Each example is a member of exactly half of the models. Batches are shuffled.

    Args:
        loss: `loss(params, example)`, as for `make_step`.
        optimizer: as for `make_step`. If it adds noise, each model gets its own.
        init: from a key to fresh parameters.
        data: a pytree of arrays with one row per example: members and non-members of the target.
        statistic: `statistic(params, example)`, a scalar such as the label's `attacks.log_odds`.
        num_shadows: an even number.
        batch_size, epochs: as the target was trained.
        known: rows that every model trains on, (N,). The result has no columns for them.
        seed: for a repeatable result.

    Returns:
        Each model's statistics and its members, both (num_shadows, N).

    Example:
        >>> loss = lambda w, x: jnp.square(w - x)
        >>> optimizer = optax.chain(jaxdp.mean_over_examples(), optax.sgd(0.1))
        >>> run = dict(num_shadows=2, batch_size=2, epochs=1, seed=0)
        >>> shadows = jaxdp.train_shadows(loss, optimizer, jax.random.normal, jnp.arange(8.0), loss, **run)
        >>> shadows.members.sum(axis=0).tolist()
        [1, 1, 1, 1, 1, 1, 1, 1]
    """
    pool, size = on_device(data)
    require_count(1, batch_size=batch_size)
    learner = Learner(jax.jit(init), loss, lambda _: optimizer, pool, int(batch_size), epochs)
    always = np.zeros(size, bool) if known is None else row_flags("known", known, size)

    def observe(members: np.ndarray, random: np.random.Generator, report: Report) -> np.ndarray:
        return measure(statistic, learner.train(members, random, report=report).params, pool)[~always]

    return run_shadows(observe, ~always, always, num_shadows, seeded(seed))


def check_num_shadows(num_shadows: int, least: int) -> None:
    if not least <= num_shadows <= MOST_SHADOWS or num_shadows % 2:
        raise InputError(f"num_shadows={num_shadows} cannot be used. Use an even number, {least} to {MOST_SHADOWS}.")


def run_shadows(
    observe: Callable[[np.ndarray, np.random.Generator, Report], np.ndarray],
    questioned: np.ndarray,
    always: np.ndarray,
    num_shadows: int,
    random: np.random.Generator,
    report: Report = lambda _: None,
) -> Shadows:
    """Stacks `observe(members, random, report)` over pairs of models that split the `questioned` rows in two."""
    check_num_shadows(num_shadows, 2)
    if (count := int(questioned.sum())) < 2:
        raise InputError(f"Shadow models split the examples in question in two, and there are {count}. Give more.")
    halves = np.array([random.permutation(count) % 2 == 0 for _ in range(int(num_shadows) // 2)])
    chosen, stopped = np.stack([halves, ~halves], axis=1).reshape(-1, count), threading.Event()

    def report_or_stop(share: float) -> None:
        if stopped.is_set():
            raise CancelledError
        report(share)

    def run(half: np.ndarray, random: np.random.Generator) -> np.ndarray:
        members = always.copy()
        members[questioned] = half
        return observe(members, random, report_or_stop)

    # The first model compiles. After that, a second thread fills the gaps between one model's small operations.
    # On a mesh there is only one, since two programs' collectives could wait for each other.
    first, *others = random.spawn(len(chosen))
    statistics = [run(chosen[0], first)]
    with ThreadPoolExecutor(2) as threads:
        try:
            statistics += (map if row_axes() else threads.map)(run, chosen[1:], others)
        finally:
            stopped.set()
    return Shadows(np.array(statistics), chosen)
