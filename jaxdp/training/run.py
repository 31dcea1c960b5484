"""A whole training run: from settings and data to weights, accuracy and a guarantee."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdp.accounting.blogs import Claim
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.accounting.schedule import count_steps
from jaxdp.data.dataset import Dataset
from jaxdp.errors import InputError
from jaxdp.models import catalog
from jaxdp.models.model import Model
from jaxdp.plan.adaptive import AdaptivePlan
from jaxdp.sampling.batches import open_reader
from jaxdp.sampling.clients import Clients, UserSource
from jaxdp.sampling.samplers import ShuffleSampler
from jaxdp.training.evaluation import evaluate
from jaxdp.training.loop import fit
from jaxdp.training.mechanisms import make_plan, make_shuffling
from jaxdp.training.optimizers import build_optimizer
from jaxdp.training.settings import Settings
from jaxdp.training.step import State, Step, StepInfo, make_microbatch_step, make_ordinary_step, make_step, mean_loss
from jaxdp.transforms.keys import Stream, host_generator, sampling_key, stream_key

_EVALUATIONS, _USERS_ROWS_AT_ONCE = 10, 256
_TOKENS_AT_ONCE = 1024  # for a pretrained model, whose logits take the most memory


class Point(NamedTuple):
    """The model on the held-out rows after `step` steps, and the ε spent by then."""

    step: int
    epsilon: float | None
    accuracy: float
    loss: float


class Progress(NamedTuple):
    step: int
    steps: int
    guarantee: Guarantee | None  # holds up to the next evaluation
    latest: Point


@dataclasses.dataclass(frozen=True)
class Outcome:
    settings: Settings
    model: Model
    params: Any
    curve: list[Point]
    guarantee: Guarantee | None
    claim: Claim | None
    block_sizes: Any
    private: dict[str, Any]  # computed from the training data without noise


def build_model(settings: Settings, dataset: Dataset) -> Model:
    """The model that resolved settings name."""
    shape, kind = dataset.train.inputs.shape[1:], (settings.lora_rank, settings.dtype)
    return catalog.build(str(settings.model), shape, dataset.num_classes, dataset.is_text, *kind)


class Run:
    """A run whose settings have all been checked. `train` carries it out."""

    def __init__(
        self, settings: Settings, dataset: Dataset, seed: int | None = None, model: Model | None = None
    ) -> None:
        clients = Clients(dataset.train, np.asarray(dataset.users)) if settings.users else None
        self.dataset, self.seed, self._size = dataset, seed, len(clients or dataset.train.labels)
        self.settings = chosen = settings.resolve(self._size, dataset.is_text)
        self._units: Any = dataset.train
        if clients:
            self._units = UserSource(clients, int(chosen.rows_per_user or 0), host_generator(seed))
        if chosen.noise_decay and dataset.validation_size is None:
            raise InputError(
                f"noise_decay={chosen.noise_decay} would follow the test rows' loss. Give validation_size=ROWS."
            )
        self.plan = make_plan(chosen, self._size, seed)
        self._batch_size = int(chosen.batch_size or 0)
        self.steps = (
            self.plan.steps if self.plan else count_steps(self._size, self._batch_size, chosen.epochs, None, "shuffle")
        )
        self.model = model or build_model(chosen, dataset)
        model_key = jax.random.wrap_key_data(stream_key(seed, Stream.MODEL), impl="threefry2x32")
        self.initial = self.model.init(model_key, jnp.asarray(dataset.train.inputs[:1]))
        promised = self.plan.guarantee_after(self.steps) if self.plan else None
        self.shuffling = make_shuffling(chosen, self.initial, self.steps, self._size, promised, seed)

    def train(self, report: Callable[[Progress], None] = lambda _: None) -> Outcome:
        started = time.perf_counter()
        step, state, batches = self.start()
        # Evaluating a pretrained model ten times could take longer than training it.
        parts = 1 if self.settings.is_pretrained else _EVALUATIONS
        stops = sorted({math.ceil(self.steps * part / parts) for part in range(1, parts + 1)})
        curve, infos = [self._evaluate(0, state)], []

        def observe(stop: int, _: int, state: State, info: StepInfo) -> None:
            infos.append(info)
            # A filter's budget can end between evaluations.
            if len(infos) == stop or (self.plan and not self.plan.steps_left()):
                curve.append(self._evaluate(len(infos), state))
            # Accounting takes a moment, so between evaluations show the next one's ε.
            report(Progress(len(infos), self.steps, self.plan.guarantee_after(stop) if self.plan else None, curve[-1]))

        for stop in stops:
            state = fit(step, state, itertools.islice(batches, stop - len(infos)), [functools.partial(observe, stop)])
            state = self._adapt(state, curve)
        params, opt_state = state
        private = {"seed": self.seed, "seconds": time.perf_counter() - started} | _statistics(infos)
        (_, claim, block_sizes), guarantee, settings = self.shuffling, None, self.settings
        if self.plan:
            guarantee = self.plan.guarantee(opt_state)
            public = (*guarantee.not_covered, "the number of classes and the inputs' shape")
            public += ("the data that the model was pretrained on",) * settings.is_pretrained
            guarantee = dataclasses.replace(guarantee, not_covered=public)
        if stated := guarantee or claim:
            settings = dataclasses.replace(settings, delta=stated.delta)
        private |= self.dataset.truncation()
        return Outcome(settings, self.model, params, curve, guarantee, claim, block_sizes, private)

    def start(self) -> tuple[Step, State, Iterator[Iterable[Any]]]:
        """The arguments of `fit`."""
        plan, data, pieces, model = self.plan, self._units, self.microbatch_size(), self.model
        loss = mean_loss(model.loss) if self.settings.users else model.loss
        optimizer = optax.chain(*[plan.aggregate()] if plan else [], self.shuffling.transform, self.optimizer())
        state = self.initial, optimizer.init(self.initial)
        if plan is None:
            return make_ordinary_step(loss, optimizer, model.frozen), state, self._shuffled_batches(pieces)
        if pieces:
            step = make_microbatch_step(loss, optimizer, plan.accumulate, model.frozen)
            return step, state, plan.microbatches(data, min(pieces, self._size))
        return make_step(loss, optimizer), state, ((*batch, *model.frozen) for batch in plan.batches(data))

    def optimizer(self) -> optax.GradientTransformation:
        """What follows the mechanism."""
        return build_optimizer(self.settings, self.steps)

    def microbatch_size(self) -> int | None:
        if self.settings.microbatch_size:
            return self.settings.microbatch_size
        rows = self.settings.rows_per_user or 1
        if self.settings.is_pretrained:
            return max(1, _TOKENS_AT_ONCE // (rows * self.dataset.train.inputs.shape[1]))
        if self.settings.users:
            return min(max(1, _USERS_ROWS_AT_ONCE // rows), self._batch_size)
        # On a CPU, convolutions run a quarter faster in pieces of about 256 rows.
        pieces = round(self._batch_size / 256)
        if pieces < 2 or self.settings.model not in catalog.IMAGE_MODELS or jax.default_backend() != "cpu":
            return None
        return math.ceil((self._batch_size + 1.5 * math.sqrt(self._batch_size)) / pieces)  # room for most Poisson draws

    def _shuffled_batches(self, piece: int | None) -> Iterator[Iterable[Any]]:
        sampler = ShuffleSampler(self._size, self._batch_size, sampling_key(self.seed))
        read, rows = open_reader(self._units, self._size), min(piece or self._batch_size, self._batch_size)
        for indices in map(sampler.indices, range(self.steps)):
            yield [read(indices[start : start + rows], rows) for start in range(0, len(indices), rows)]

    def _adapt(self, state: State, curve: list[Point]) -> State:
        """Under `noise_decay`, cuts the noise once for each evaluation that was no better than those before it."""
        if not isinstance(self.plan, AdaptivePlan):
            return state
        losses = np.array([point.loss for point in curve])
        stalls = int((losses[1:] >= np.minimum.accumulate(losses)[:-1]).sum())
        return self.plan.adapt(
            state, noise_multiplier=self.plan.noise_multiplier * (self.settings.noise_decay or 1) ** stalls
        )

    def _evaluate(self, step: int, state: State) -> Point:
        accuracy, loss = evaluate(self.model, state[0], self.dataset.held_out, self.dataset.num_classes)
        if not math.isfinite(loss):
            rate = self.settings.learning_rate
            raise InputError(f"The model diverged by step {step}. Lower learning_rate={rate}, or scale the inputs.")
        return Point(step, self.plan.guarantee_after(step).epsilon if self.plan else None, accuracy, loss)


def _statistics(infos: list[StepInfo]) -> dict[str, Any]:
    loss, examples, nonfinite = np.array(jax.device_get(infos), np.float64).T
    return {
        "train_loss": [
            total / count if count else None for total, count in zip(loss, examples - nonfinite, strict=True)
        ],
        "batch_sizes": examples.astype(int).tolist(),
        "nonfinite_gradients": int(nonfinite.sum()),
    }
