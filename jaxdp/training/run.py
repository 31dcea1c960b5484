"""A whole training run: from settings and data to weights, accuracy and a guarantee."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxdp.accounting.guarantee import Guarantee
from jaxdp.accounting.schedule import count_steps
from jaxdp.data.dataset import Dataset
from jaxdp.errors import InputError
from jaxdp.models import catalog
from jaxdp.plan.plan import Plan
from jaxdp.sampling.batches import open_reader
from jaxdp.sampling.samplers import ShuffleSampler
from jaxdp.training.evaluation import evaluate
from jaxdp.training.loop import fit
from jaxdp.training.optimizers import build_optimizer
from jaxdp.training.settings import Settings
from jaxdp.training.step import State, Step, StepInfo, make_microbatch_step, make_step
from jaxdp.transforms.aggregate import mean_over_examples
from jaxdp.transforms.keys import Stream, sampling_key, stream_key

_EVALUATIONS = 10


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
    params: Any
    curve: list[Point]
    guarantee: Guarantee | None
    private: dict[str, Any]  # computed from the training data without noise


class Run:
    """A run whose settings have all been checked. `train` carries it out."""

    def __init__(self, settings: Settings, dataset: Dataset, seed: int | None = None) -> None:
        self.dataset, self.seed, self._size = dataset, seed, len(dataset.train.labels)
        self.settings = chosen = settings.resolve(self._size, dataset.is_text)
        self.model = catalog.build(
            str(chosen.model), dataset.train.inputs.shape[1:], dataset.num_classes, dataset.is_text
        )
        self._model_key = jax.random.wrap_key_data(stream_key(seed, Stream.MODEL), impl="threefry2x32")
        self.plan = make_plan(chosen, self._size, seed) if chosen.mechanism == "dpsgd" else None
        self._batch_size = int(chosen.batch_size or 0)
        self.steps = count_steps(self._size, self._batch_size, chosen.epochs, None, chosen.sampling or "shuffle")

    def train(self, report: Callable[[Progress], None] = lambda _: None) -> Outcome:
        started = time.perf_counter()
        step, state, batches = self.start()
        stops = sorted({math.ceil(self.steps * part / _EVALUATIONS) for part in range(1, _EVALUATIONS + 1)})
        curve, infos = [self._evaluate(0, state)], []

        def observe(done: int, state: State, info: StepInfo) -> None:
            infos.append(info)
            # Accounting takes a moment, so between evaluations show the next one's ε.
            upcoming = stops[len(curve) - 1]
            if done == upcoming:
                curve.append(self._evaluate(done, state))
            report(Progress(done, self.steps, self.plan.guarantee_after(upcoming) if self.plan else None, curve[-1]))

        params, opt_state = fit(step, state, batches, [observe])
        private = {"seed": self.seed, "seconds": time.perf_counter() - started} | _statistics(infos)
        if self.plan is None:
            return Outcome(self.settings, params, curve, None, private)
        guarantee = self.plan.guarantee(opt_state)
        public = (*guarantee.not_covered, "the number of classes and the inputs' shape")
        settings = dataclasses.replace(self.settings, delta=self.plan.delta)
        return Outcome(settings, params, curve, dataclasses.replace(guarantee, not_covered=public), private)

    def start(self) -> tuple[Step, State, Iterable[Iterable[Any]]]:
        """The arguments of `fit`."""
        plan, data, pieces = self.plan, self.dataset.train, self.microbatch_size()
        optimizer = optax.chain(
            plan.aggregate() if plan else mean_over_examples(), build_optimizer(self.settings, self.steps)
        )
        params = jax.jit(self.model.init)(self._model_key, data.inputs[:1])
        state = params, optimizer.init(params)
        if plan and pieces:
            step = make_microbatch_step(self.model.loss, optimizer, plan.accumulate)
            return step, state, plan.microbatches(data, min(pieces, self._size))
        return make_step(self.model.loss, optimizer), state, plan.batches(data) if plan else self._shuffled_batches()

    def microbatch_size(self) -> int | None:
        """On a CPU, convolutions run a quarter faster in pieces of about 256 rows."""
        pieces = round(self._batch_size / 256)
        images = self.settings.model in catalog.IMAGE_MODELS
        if self.settings.microbatch_size or pieces < 2 or not images or jax.default_backend() != "cpu":
            return self.settings.microbatch_size
        return math.ceil((self._batch_size + 1.5 * math.sqrt(self._batch_size)) / pieces)  # room for most Poisson draws

    def _shuffled_batches(self) -> Iterable[Iterable[Any]]:
        sampler = ShuffleSampler(self._size, self._batch_size, sampling_key(self.seed))
        read = open_reader(self.dataset.train, self._size)
        return (read(sampler.indices(step), self._batch_size) for step in range(self.steps))

    def _evaluate(self, step: int, state: State) -> Point:
        accuracy, loss = evaluate(self.model, state[0], self.dataset.held_out, self.dataset.num_classes)
        if not math.isfinite(loss):
            rate = self.settings.learning_rate
            raise InputError(f"The model diverged by step {step}. Lower learning_rate={rate}, or scale the inputs.")
        return Point(step, self.plan.guarantee_after(step).epsilon if self.plan else None, accuracy, loss)


def make_plan(settings: Settings, num_examples: int, seed: int | None) -> Plan:
    """The plan for resolved, private settings."""
    given = vars(settings)
    shared = {name: given[name] for name in ("batch_size", "max_norm", "epochs", "delta", "sampling")}
    shared |= {"num_examples": num_examples, "key": seed}
    if given["noise_multiplier"] is None:
        return Plan.calibrate(epsilon=given["epsilon"], **shared)
    return Plan(noise_multiplier=given["noise_multiplier"], **shared)


def _statistics(infos: list[StepInfo]) -> dict[str, Any]:
    loss, examples, nonfinite = np.array(jax.device_get(infos), np.float64).T
    return {
        "train_loss": [
            total / count if count else None for total, count in zip(loss, examples - nonfinite, strict=True)
        ],
        "batch_sizes": examples.astype(int).tolist(),
        "nonfinite_gradients": int(nonfinite.sum()),
    }
