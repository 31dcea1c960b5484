"""Shadow models: the attacker's own models, trained on known halves of the examples in question."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from jaxdp.accounting.schedule import count_steps
from jaxdp.devices.mesh import padded_rows, row_axes, shard_parameters, split_rows
from jaxdp.errors import InputError, require_count, spelt
from jaxdp.gradients.analysis import Loss
from jaxdp.studies.arguments import on_device, row_flags, seeded
from jaxdp.training.loop import fit
from jaxdp.training.step import State, StepInfo, make_step
from jaxdp.transforms.noise import NoiseState
from jaxdp.transforms.shuffle import ShuffleState

MOST_SHADOWS = 4096
_MEASURED_ROWS = 256

# Takes the share of one model's training that was just done.
Report: TypeAlias = Callable[[float], None]


class Shadows(NamedTuple):
    """Each shadow model's statistic for each example in question, and whether it trained on it: (M,
    N).
    """

    statistics: np.ndarray
    members: np.ndarray


def train_shadows(
    loss: Loss,
    optimizer: optax.GradientTransformation,
    init: Callable[[jax.Array], Any],
    data: Any,
    statistic: Callable[[Any, Any], Any],
    *,
    num_shadows: int,
    batch_size: int,
    epochs: float,
    known: ArrayLike | None = None,
    seed: int | None = None,
) -> Shadows:
    """Trains models on random halves of `data`, for `attacks.lira(target, *shadows)` and
    `attacks.rmia`.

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
        >>> init, data = jax.random.normal, jnp.arange(8.0)
        >>> shadows = jaxdp.train_shadows(loss, optimizer, init, data, loss, **run)
        >>> shadows.members.sum(axis=0).tolist()
        [1, 1, 1, 1, 1, 1, 1, 1]
    """
    pool, size = on_device(data)
    require_count(1, batch_size=batch_size)
    always = np.zeros(size, bool) if known is None else row_flags("known", known, size)
    init, step, width = jax.jit(init), make_step(loss, optimizer), padded_rows(int(batch_size))

    @jax.jit
    def step_on_rows(state: State, pool: Any, ids: jax.Array) -> tuple[State, StepInfo]:
        return step(state, *split_rows((jax.tree.map(lambda column: column[ids], pool), ids >= 0)))

    @jax.jit
    def measure(params: Any, pool: Any) -> Any:
        return jax.lax.map(functools.partial(statistic, params), pool, batch_size=_MEASURED_ROWS)

    def batches(rows: np.ndarray, random: np.random.Generator) -> Iterator[tuple[Any, np.ndarray]]:
        while True:
            for ids in np.array_split(random.permutation(rows), math.ceil(len(rows) / batch_size)):
                yield pool, np.pad(ids, (0, width - len(ids)), constant_values=-1)

    def observe(members: np.ndarray, random: np.random.Generator, report: Report) -> np.ndarray:
        rows = np.flatnonzero(members)
        steps = count_steps(len(rows), min(int(batch_size), len(rows)), epochs, None, "shuffle")
        key = jax.random.wrap_key_data(jax.numpy.asarray(_key_words(random)), impl="threefry2x32")
        params = init(jax.random.split(key)[0])
        state = shard_parameters((params, _with_fresh_noise(optimizer.init(params), random)))
        state = fit(
            step_on_rows,
            state,
            itertools.islice(batches(rows, random), steps),
            [lambda *_: report(1 / steps)],
        )
        return np.asarray(measure(state[0], pool))[~always]

    return run_shadows(observe, ~always, always, num_shadows, seeded(seed))


def _key_words(random: np.random.Generator) -> np.ndarray:
    return random.integers(2**32, size=2, dtype=np.uint32)


def _with_fresh_noise(opt_state: Any, random: np.random.Generator) -> Any:
    """A seeded aggregate would give every model the same noise, and an unseeded one would ignore
    the seed.
    """

    def is_noise(node: Any) -> bool:
        return isinstance(node, NoiseState | ShuffleState)

    return jax.tree.map(
        lambda x: x._replace(key=_key_words(random)) if is_noise(x) else x,
        opt_state,
        is_leaf=is_noise,
    )


def check_num_shadows(num_shadows: int, least: int) -> None:
    if not least <= num_shadows <= MOST_SHADOWS or num_shadows % 2:
        raise InputError(
            f"{spelt('num_shadows')}={num_shadows} cannot be used. "
            f"Use an even number, {least} to {MOST_SHADOWS}."
        )


def run_shadows(
    observe: Callable[[np.ndarray, np.random.Generator, Report], np.ndarray],
    questioned: np.ndarray,
    always: np.ndarray,
    num_shadows: int,
    random: np.random.Generator,
    report: Report = lambda _: None,
) -> Shadows:
    """Like `train_shadows`, for models that you train in your own way.

    Args:
        observe: `observe(members, random, report)` trains a model on the rows that `members` marks,
            and returns its statistics. Two threads call it.
        questioned: the rows that each pair of models splits in two, (N,).
        always: the rows that every model trains on, (N,).
        num_shadows: an even number.
        random: chooses the halves, and gives each model a generator of its own.
        report: gets what `observe` reports, which is the share of its training that was just done.

    Returns:
        Each model's statistics, and which of the questioned rows it trained on.

    Example:
        >>> everyone, random = np.ones(4, bool), np.random.default_rng(0)
        >>> count = lambda members, random, report: members.sum()
        >>> run_shadows(count, everyone, ~everyone, 2, random)[0].tolist()
        [2, 2]
    """
    check_num_shadows(num_shadows, 2)
    if (count := int(questioned.sum())) < 2:
        raise InputError(
            f"Shadow models split the examples in question in two, and there are {count}. "
            "Give more."
        )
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

    # The first model compiles. After that, a second thread fills the gaps between one model's small
    # operations. On a mesh there is only one, since two programs' collectives could wait for each
    # other.
    first, *others = random.spawn(len(chosen))
    statistics = [run(chosen[0], first)]
    with ThreadPoolExecutor(2) as threads:
        try:
            statistics += (map if row_axes() else threads.map)(run, chosen[1:], others)
        finally:
            stopped.set()
    return Shadows(np.array(statistics), chosen)
