"""Trains many models on subsets of one data set, with one compilation of the shared step."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdp.accounting.schedule import count_steps
from jaxdp.devices.mesh import padded_rows, shard_parameters, split_rows
from jaxdp.gradients.analysis import Loss
from jaxdp.sampling.samplers import SAMPLERS
from jaxdp.training.step import State, loops_slowly, make_step
from jaxdp.transforms.noise import NoiseState
from jaxdp.transforms.shuffle import ShuffleState

Statistic: TypeAlias = Callable[..., Any]  # of the parameters, one example and anything shared
Report: TypeAlias = Callable[[float], None]  # takes the share of one model's training that was just done
Order: TypeAlias = Callable[[np.random.Generator, np.ndarray], np.ndarray]

_STEPS_PER_CALL = 32
_MOST_LOOPED_WEIGHTS = 2**23
_MEASURED_ROWS = 256


class Trained(NamedTuple):
    params: Any
    opt_state: Any
    checkpoints: list[Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """A way to train, bound to a pool of examples. It keeps no ledger, so it states no guarantee.

    Attributes:
        init: from a key to fresh parameters. It is not compiled here, since it may hold a pretrained model.
        loss: `loss(params, example, *shared)`.
        optimizer: from the run's number of steps, which is traced, to a chain that starts with an
            aggregate or with `track_gnq`. The gradients' ids are rows of the pool.
        pool: arrays with one row per example, on the device.
        sampling: "poisson", "fixed", or "shuffle", which cuts each epoch into batches of even size.
        order: an epoch's order of the given rows, for "shuffle".
        augment: `augment(key, example)`, applied afresh at each step.
    """

    init: Callable[[jax.Array], Any]
    loss: Loss
    optimizer: Callable[[Any], optax.GradientTransformation]
    pool: Any
    batch_size: int
    epochs: float
    sampling: str = "shuffle"
    order: Order = np.random.Generator.permutation
    augment: Callable[[jax.Array, Any], Any] | None = None
    shared: tuple[Any, ...] = ()

    def train(
        self, members: np.ndarray, random: np.random.Generator, checkpoints: int = 0, report: Report = lambda _: None
    ) -> Trained:
        """Trains a new model on the rows that `members` marks, keeping evenly spaced checkpoints."""
        rows = np.flatnonzero(members)
        batch_size = min(self.batch_size, len(rows))  # the defence may leave fewer rows than a batch
        steps = count_steps(len(rows), batch_size, self.epochs, None, self.sampling)
        batches = self._batches(rows, batch_size, random)
        key = jax.random.wrap_key_data(jnp.asarray(_key_words(random)), impl="threefry2x32")
        model_key, augmentation_key = jax.random.split(key)
        params = self.init(model_key)
        state = shard_parameters((params, _with_fresh_noise(self.optimizer(steps).init(params), random)))
        saved, done = [], 0
        for stop in np.linspace(0, steps, max(checkpoints, 1) + 1)[1:].round().astype(int).tolist():
            while done < stop:
                chosen = list(itertools.islice(batches, min(self._steps_per_call, stop - done)))
                width = padded_rows(max(self.batch_size, *map(len, chosen)))
                ids = np.full((self._steps_per_call, width), -1, np.int32)
                for row, batch in zip(ids, chosen, strict=False):
                    row[: len(batch)] = batch
                state = self._advance(state, self.pool, ids, done, len(chosen), steps, augmentation_key, *self.shared)
                jax.block_until_ready(state)
                done += len(chosen)
                report(len(chosen) / steps)
            saved.append(state[0])
        return Trained(state[0], state[1], saved[:checkpoints])

    def _batches(self, rows: np.ndarray, batch_size: int, random: np.random.Generator) -> Iterator[np.ndarray]:
        if self.sampling == "shuffle":
            # A short last batch would weigh more in the mean, and score higher in GNQ.
            while True:
                yield from np.array_split(self.order(random, rows), math.ceil(len(rows) / batch_size))
        sampler = SAMPLERS[self.sampling](len(rows), batch_size, tuple(_key_words(random).tolist()))
        for step in itertools.count():
            batch = rows[sampler.indices(step)]
            # The larger of the sampler's two usual sizes, so that one compilation serves.
            size = sampler.padded_size(max(len(batch), sampler.padded_size(0) + 1))
            yield np.pad(batch, (0, size - len(batch)), constant_values=-1)

    @functools.cached_property
    def _steps_per_call(self) -> int:
        """A loop on the device saves the host's time."""
        params = jax.eval_shape(self.init, jax.random.key(0))
        example = jax.tree.map(lambda column: jax.ShapeDtypeStruct(column.shape[1:], column.dtype), self.pool)
        large = sum(leaf.size for leaf in jax.tree.leaves((params, self.shared))) > _MOST_LOOPED_WEIGHTS
        return 1 if large or loops_slowly(self.loss, params, example, *self.shared) else _STEPS_PER_CALL

    @functools.cached_property
    def _advance(self) -> Callable[..., State]:
        def loss(params: Any, row: Any, *shared: Any) -> jax.Array:
            return self.loss(params, row[0], *shared)

        def advance(
            state: State, pool: Any, ids: Any, done: int, count: int, steps: int, key: Any, *shared: Any
        ) -> State:
            step = make_step(loss, self.optimizer(steps), ids_of=lambda rows: rows[1])

            def take(index: Any, state: State) -> State:
                batch = jax.tree.map(lambda column: column[ids[index]], pool)
                if self.augment:
                    keys = jax.random.split(jax.random.fold_in(key, done + index), ids.shape[1])
                    batch = jax.vmap(self.augment)(keys, batch)
                return step(state, *split_rows(((batch, ids[index]), ids[index] >= 0)), *shared)[0]

            return shard_parameters(take(0, state) if len(ids) == 1 else jax.lax.fori_loop(0, count, take, state))

        return jax.jit(advance)


def measure(statistic: Statistic, params: Any, data: Any, *shared: Any, rows: int = _MEASURED_ROWS) -> Any:
    """`statistic(params, example, *shared)` for every row of `data`, as host arrays."""
    size = len(jax.tree.leaves(data)[0])
    rows = min(size, rows)
    parts = [_measure(statistic, params, data, start, rows, *shared) for start in range(0, size, rows)]
    return jax.tree.map(lambda *columns: np.concatenate(columns)[:size], *parts)


@functools.partial(jax.jit, static_argnames=("statistic", "rows"))
def _measure(statistic: Statistic, params: Any, data: Any, start: int, rows: int, *shared: Any) -> Any:
    batch = jax.tree.map(lambda column: column.at[start + jnp.arange(rows)].get(mode="clip"), data)
    return jax.vmap(lambda example: statistic(params, example, *shared))(split_rows(batch))


def _key_words(random: np.random.Generator) -> np.ndarray:
    return random.integers(2**32, size=2, dtype=np.uint32)


def _with_fresh_noise(opt_state: Any, random: np.random.Generator) -> Any:
    """A seeded aggregate would give every model the same noise, and an unseeded one would ignore the seed."""

    def is_noise(node: Any) -> bool:
        return isinstance(node, NoiseState | ShuffleState)

    return jax.tree.map(lambda x: x._replace(key=_key_words(random)) if is_noise(x) else x, opt_state, is_leaf=is_noise)
