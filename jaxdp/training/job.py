"""`prepare`: checks a run's settings against its data, and makes all that training needs."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdp.accounting.schedule import count_steps
from jaxdp.accounting.whole_run import WholeRun
from jaxdp.data.dataset import Dataset, Split
from jaxdp.errors import InputError
from jaxdp.mechanisms.mechanism import PlannedRun, RunSize, Stage
from jaxdp.models.model import Model
from jaxdp.plan.plan import Plan
from jaxdp.training import assembly
from jaxdp.training.census import spent_on_facts
from jaxdp.training.gan_model import build_gan
from jaxdp.training.optimizers import build_optimizer
from jaxdp.training.settings import Settings
from jaxdp.training.step import State, Step
from jaxdp.transforms.keys import Key, Stream, secured, stream_key


class Wrapper:
    """Changes what a job trains, as an audit's canaries do. This base class changes nothing."""

    def model(self, model: Model, settings: Settings) -> Model:
        """Returns the model to train in place of `model`."""
        return model

    def optimizer(self, optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
        """Returns the optimizer for that model."""
        return optimizer

    def weights(self, weights: Any, state: State) -> Any:
        """Returns the weights to evaluate and keep, given the usual ones and the whole state."""
        return weights


@dataclasses.dataclass(frozen=True)
class Job:
    """A run whose settings have all been checked. `trainer.fit` carries it out, once.

    Attributes:
        settings: with every default filled in.
        model: before any statistics of the data are fitted, and before the `wrapper`.
        initial: the first weights of the wrapped model.
        plan: draws the batches and keeps the ledger, if the mechanism adds noise.
        stage: what the mechanism does between the aggregate and the optimizer.
        whole: how the run's ε is shared between facts, training and metrics.
        key: the source of all the run's randomness. `seed` is the user's, if they gave one.
        features: the data set as frozen features, if several jobs share them.
        evaluations: how many times the held-out rows are evaluated, after the start.
    """

    settings: Settings
    dataset: Dataset
    model: Model
    initial: Any
    plan: Plan | None
    stage: Stage | None
    optimizer: optax.GradientTransformation
    batch_size: int
    steps: int
    whole: WholeRun
    key: Key | None
    seed: int | None
    wrapper: Wrapper
    features: Dataset | None
    evaluations: int


class Training(NamedTuple):
    """What a step builder makes of a job."""

    step: Step
    state: State
    batches: Iterator[Iterable[Any]]  # each is the step's arguments after the state
    settings: Settings  # with the choices that fit the device's memory
    model: Model  # wrapped, and with its statistics
    weights: Callable[[State], Any]  # those to evaluate and keep
    tally: Callable[[Any], np.ndarray]  # of such weights, on the held-out rows
    generators: Sequence[np.random.Generator] = ()  # those whose positions a checkpoint must hold
    samples: Callable[[Any], Split] | None = None  # of a generator with such weights


def prepare(
    settings: Settings,
    dataset: Dataset,
    seed: Key | None = None,
    *,
    model: Model | None = None,
    features: Dataset | None = None,
    whole: WholeRun | None = None,
    wrapper: Wrapper | None = None,
    evaluations: int | None = None,
) -> Job:
    """Makes a job. It trains nothing, and spends none of the plan's budget.

    Args:
        settings: what to train, and how.
        dataset: the training rows and the held-out ones.
        seed: makes the run repeatable. The guarantee fails against whoever knows it.
        model: to train in place of the one that `settings` names.
        features: `assembly.extract` of the data set, to save computing frozen features again.
        whole: the budget of the search that this run is part of.
        wrapper: changes what is trained.
        evaluations: by default 10, or fewer where each is slow.
    """
    key, count = secured(seed, settings.secure), _planned_count(dataset, settings.batch_size)
    settings = _resolved(settings, dataset, count)
    if model is None:
        model = build_gan(settings, dataset) if settings.spec.generates else assembly.build_model(settings, dataset)
    model, wrapper = dataclasses.replace(model, task=dataset.task), wrapper or Wrapper()
    whole = whole or spent_on_facts(dataset, settings.epsilon)
    epsilon = settings.epsilon and whole.epsilon_left(settings.epsilon)
    size = run_size(settings, count)._replace(noisy_count=dataset.is_count_noisy, key=key)
    left = dataclasses.replace(settings, epsilon=epsilon, delta=whole.delta_left(settings.delta))
    plan = left.build_mechanism().plan(size)
    steps = plan.steps if plan else count_steps(dataset.exact_count, size.batch_size, size.epochs, None, "shuffle")
    model_key = jax.random.wrap_key_data(stream_key(key, Stream.MODEL), impl="threefry2x32")
    # Zeros, since a model may set its first weights from its input.
    initial = wrapper.model(model, settings).init(model_key, jnp.zeros_like(dataset.train.inputs[:1]))
    stage = settings.build_mechanism().stage(initial, planned_run(plan, steps, count, key))
    if settings.spec.generates:
        _check_generator(settings, stage, steps)
    return Job(
        settings=settings,
        dataset=dataset,
        model=model,
        initial=initial,
        plan=plan,
        stage=stage,
        optimizer=wrapper.optimizer(build_optimizer(settings, steps, plan)),
        batch_size=size.batch_size,
        steps=steps,
        whole=whole,
        key=key,
        seed=seed if isinstance(seed, int) else None,
        wrapper=wrapper,
        features=features,
        evaluations=evaluations or _usual_evaluations(settings),
    )


def run_size(settings: Settings, num_examples: int) -> RunSize:
    """For resolved settings."""
    assert settings.batch_size
    assert settings.epochs
    unit = "user" if settings.users else "example"
    return RunSize(num_examples, settings.batch_size, settings.epochs, unit, secure=settings.secure)


def planned_run(plan: Plan | None, steps: int, num_examples: int, key: Key | None = None) -> PlannedRun:
    return PlannedRun(steps, num_examples, lambda: plan.guarantee_after(steps) if plan else None, key)


def _resolved(settings: Settings, dataset: Dataset, count: int) -> Settings:
    if settings.is_private and settings.private_evaluation is None:
        settings = dataclasses.replace(settings, private_evaluation=dataset.census is not None)
    if settings.noise_decay and dataset.validation_size is None:
        raise InputError(
            f"noise_decay={settings.noise_decay} would follow the test rows' loss. Give validation_size=ROWS."
        )
    settings = settings.with_usual_statistics(assembly.estimates_scale(dataset))
    return settings.resolve(count, dataset.is_text, bool(dataset.table))


def _planned_count(dataset: Dataset, batch_size: int | None) -> int:
    """A batch of about all the rows is no mistake, though a noisy count may fall short of it."""
    if dataset.is_count_noisy and batch_size and dataset.count < batch_size <= 2 * dataset.count:
        return batch_size
    return dataset.count


def _check_generator(settings: Settings, stage: Stage | None, steps: int) -> None:
    if stage:
        raise InputError(
            f"model=gan takes no shuffle, or other change to its updates. Drop mechanism={settings.mechanism}."
        )
    turns = settings.discriminator_steps
    if turns and turns > steps:
        raise InputError(f"discriminator_steps={turns} is past the run's {steps} steps. Give more epochs.")


def _usual_evaluations(settings: Settings) -> int:
    if settings.spec.is_pretrained:  # ten could take longer than the training
        return 1
    return 2 if settings.spec.generates else 10  # each of a generator's trains a classifier
