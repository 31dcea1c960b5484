"""A research loop, built on `jaxdp.make_step`: it trains many models on subsets of one pool, with
one compilation.

Unlike the trainer, it takes any optimizer and any order of the rows, and it keeps no ledger.
"""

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

import jaxdp
from jaxdp.data import Dataset, Split
from jaxdp.models import Model
from jaxdp.training import PoissonSampler, Settings, cooldown, prepare

Order: TypeAlias = Callable[[np.random.Generator, np.ndarray], np.ndarray]

_STEPS_PER_CALL = 32
_MOST_LOOPED_WEIGHTS = 2**23


class Trained(NamedTuple):
    params: Any
    opt_state: Any
    checkpoints: list[Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """A way to train, bound to a pool of examples. It keeps no ledger, so it states no guarantee.

    Attributes:
        init: from a key to fresh parameters. It is not compiled here, since it may hold a
            pretrained model.
        loss: `loss(params, example, *shared)`.
        optimizer: from the run's number of steps, which is traced, to a chain that starts with an
            aggregate or with `track_gnq`. The gradients' ids are rows of the pool.
        pool: arrays with one row per example, on the device.
        sampling: "poisson", or "shuffle", which cuts each epoch into batches of even size.
        order: an epoch's order of the given rows, for "shuffle".
        augment: `augment(key, example)`, applied afresh at each step.
    """

    init: Callable[[jax.Array], Any]
    loss: Callable[..., jax.Array]
    optimizer: Callable[[Any], optax.GradientTransformation]
    pool: Any
    batch_size: int
    epochs: float
    sampling: str = "shuffle"
    order: Order = np.random.Generator.permutation
    augment: Callable[[jax.Array, Any], Any] | None = None
    shared: tuple[Any, ...] = ()

    def train(
        self, members: np.ndarray, random: np.random.Generator, checkpoints: int = 0
    ) -> Trained:
        """Trains a new model on the rows that `members` marks, keeping evenly spaced
        checkpoints.
        """
        rows = np.flatnonzero(members)
        # The defence may leave fewer rows than a batch.
        batch_size = min(self.batch_size, len(rows))
        steps = self._count_steps(len(rows), batch_size)
        batches = self._batches(rows, batch_size, random)
        key = jax.random.wrap_key_data(jnp.asarray(_key_words(random)), impl="threefry2x32")
        model_key, augmentation_key = jax.random.split(key)
        params = self.init(model_key)
        state = params, _with_fresh_noise(self.optimizer(steps).init(params), random)
        saved, done = [], 0
        for stop in np.linspace(0, steps, max(checkpoints, 1) + 1)[1:].round().astype(int).tolist():
            while done < stop:
                chosen = list(itertools.islice(batches, min(self._steps_per_call, stop - done)))
                width = max(self.batch_size, *map(len, chosen))
                ids = np.full((self._steps_per_call, width), -1, np.int32)
                for row, batch in zip(ids, chosen, strict=False):
                    row[: len(batch)] = batch
                state = self._advance(
                    state, self.pool, ids, done, len(chosen), steps, augmentation_key, *self.shared
                )
                jax.block_until_ready(state)
                done += len(chosen)
            saved.append(state[0])
        return Trained(state[0], state[1], saved[:checkpoints])

    def _count_steps(self, count: int, batch_size: int) -> int:
        per_epoch = (
            math.ceil(count / batch_size) if self.sampling == "shuffle" else count / batch_size
        )
        return max(1, round(self.epochs * per_epoch))

    def _batches(
        self, rows: np.ndarray, batch_size: int, random: np.random.Generator
    ) -> Iterator[np.ndarray]:
        if self.sampling == "shuffle":
            # A short last batch would weigh more in the mean, and score higher in GNQ.
            while True:
                yield from np.array_split(
                    self.order(random, rows), math.ceil(len(rows) / batch_size)
                )
        sampler = PoissonSampler(len(rows), batch_size, tuple(_key_words(random).tolist()))
        for step in itertools.count():
            batch = rows[sampler.indices(step)]
            # The larger of the sampler's two usual sizes, so that one compilation serves.
            size = sampler.padded_size(max(len(batch), sampler.padded_size(0) + 1))
            yield np.pad(batch, (0, size - len(batch)), constant_values=-1)

    @functools.cached_property
    def _steps_per_call(self) -> int:
        """A loop on the device saves the host's time."""
        params = jax.eval_shape(self.init, jax.random.key(0))
        large = (
            sum(leaf.size for leaf in jax.tree.leaves((params, self.shared))) > _MOST_LOOPED_WEIGHTS
        )
        # XLA on a CPU has no fast kernel for a convolution's gradient inside a loop.
        convolves = jax.default_backend() == "cpu" and any(
            leaf.ndim == 4 for leaf in jax.tree.leaves(params)
        )
        return 1 if large or convolves else _STEPS_PER_CALL

    @functools.cached_property
    def _advance(self) -> Callable[..., Any]:
        def loss(params: Any, row: Any, *shared: Any) -> jax.Array:
            return self.loss(params, row[0], *shared)

        def advance(
            state: Any,
            pool: Any,
            ids: Any,
            done: int,
            count: int,
            steps: int,
            key: Any,
            *shared: Any,
        ) -> Any:
            step = jaxdp.make_step(loss, self.optimizer(steps), ids_of=lambda rows: rows[1])

            def take(index: Any, state: Any) -> Any:
                batch = jax.tree.map(lambda column: column[ids[index]], pool)
                if self.augment:
                    keys = jax.random.split(jax.random.fold_in(key, done + index), ids.shape[1])
                    batch = jax.vmap(self.augment)(keys, batch)
                return step(state, (batch, ids[index]), ids[index] >= 0, *shared)[0]

            return take(0, state) if len(ids) == 1 else jax.lax.fori_loop(0, count, take, state)

        return jax.jit(advance)


def build_learner(model: Model, settings: Settings, pool: Split, num_members: int) -> Learner:
    """A learner with the trainer's defaults.

    Any noise or shuffle is that of a run on `num_members` examples.
    """
    members = Split(*(column[:num_members] for column in pool))
    job = prepare(
        settings,
        Dataset(members, members, int(pool.labels.max()) + 1, task=model.task),
        model=model,
    )
    plan, chosen, aggregate = job.plan, job.config.optimizer, jaxdp.mean_over_examples()
    if plan:
        aggregate = jaxdp.dp_aggregate(
            plan.max_norm, plan.noise_multiplier, plan.batch_size, clipping=plan.clipping
        )
    staged = job.stage.transform if job.stage else optax.identity()
    descend = {"sgd": functools.partial(optax.sgd, momentum=0.9), "adam": optax.adam}[chosen.name]
    return Learner(
        init=functools.partial(model.init, inputs=jnp.asarray(pool.inputs[:1])),
        loss=model.loss,
        optimizer=lambda steps: optax.chain(
            aggregate, staged, descend(cooldown(chosen.learning_rate, steps))
        ),
        pool=jax.device_put(pool),
        batch_size=chosen.batch_size,
        epochs=chosen.epochs,
        sampling=plan.sampling if plan else "shuffle",
        shared=model.frozen,
    )


def _key_words(random: np.random.Generator) -> np.ndarray:
    return random.integers(2**32, size=2, dtype=np.uint32)


def _with_fresh_noise(opt_state: Any, random: np.random.Generator) -> Any:
    """A seeded aggregate would give every model the same noise, and an unseeded one would ignore
    the seed.
    """

    def is_noise(node: Any) -> bool:
        return "key" in getattr(node, "_fields", ())

    return jax.tree.map(
        lambda x: x._replace(key=_key_words(random)) if is_noise(x) else x,
        opt_state,
        is_leaf=is_noise,
    )
