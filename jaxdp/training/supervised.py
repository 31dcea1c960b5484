"""Builds the step and the batches that train a model to predict its labels."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdp.data.dataset import Dataset
from jaxdp.devices.mesh import shard_parameters
from jaxdp.gradients.analysis import Loss
from jaxdp.models.features import OnFeatures
from jaxdp.models.model import Model
from jaxdp.sampling.batches import Batch, open_reader
from jaxdp.sampling.buckets import Buckets, equal_microbatches
from jaxdp.sampling.clients import Clients, UserSource
from jaxdp.sampling.samplers import ShuffleSampler
from jaxdp.training import assembly, microbatches, views
from jaxdp.training.checkpoints import FORMAT_VERSION
from jaxdp.training.evaluation import tally_rows
from jaxdp.training.job import Job, Training
from jaxdp.training.settings import Settings
from jaxdp.training.step import (
    MicrobatchStep,
    State,
    Step,
    make_microbatch_step,
    make_ordinary_step,
    make_step,
    mean_loss,
)
from jaxdp.transforms.averaging import average_weights, averaged_weights
from jaxdp.transforms.keys import Stream, host_generator, sampling_key


@dataclasses.dataclass(frozen=True)
class _Examples:
    """What a step differentiates: rows, users, or several views of either."""

    data: Any
    loss: Loss
    with_keys: Callable[[Iterable[Batch]], Iterator[Batch]] = iter
    generators: tuple[np.random.Generator, ...] = ()


def start(job: Job, steps_done: int = 0, began_in: int = FORMAT_VERSION) -> Training:
    """Spends the budget for statistics, and builds the step.

    A run that is resumed gives the steps that it has taken, and the format that it began in.
    """
    settings = job.settings
    whole_model = _with_scale(job, began_in)
    head, head_data = whole_model, job.dataset
    if isinstance(whole_model, OnFeatures):
        whole_model, head_data = _on_features(job, whole_model)
        head = dataclasses.replace(whole_model.head, task=whole_model.task)
    model, head = job.wrapper.model(whole_model, settings), job.wrapper.model(head, settings)
    # Each view of an image has features of its own, so they cannot be computed once.
    trained, dataset = (model, job.dataset) if settings.augment else (head, head_data)

    optimizer = _chain(job)
    # A copy, since each step takes over its state's memory.
    state = shard_parameters(jax.tree.map(jnp.copy, (job.initial, optimizer.init(job.initial))))
    examples = _examples(job, trained, dataset)
    step, batches, chosen = _step_and_batches(job, trained, dataset, examples, optimizer, state, steps_done)

    def weights(state: State) -> Any:
        return job.wrapper.weights(averaged_weights(*state) if settings.ema_decay else state[0], state)

    def tally(params: Any) -> np.ndarray:
        return tally_rows(head, params, head_data.held_out, head_data.num_classes)

    return Training(step, state, batches, chosen, model, weights, tally, examples.generators)


def shuffled_batches(
    job: Job, data: Any, rows: int, steps_done: int, lengths: np.ndarray | None = None
) -> Iterator[list[Batch]]:
    """Each step's microbatches of `rows` rows, for a job with no plan."""
    size = job.dataset.exact_count
    sampler = ShuffleSampler(size, job.batch_size, sampling_key(job.key))
    open_rows = functools.partial(open_reader, num_examples=size)
    cut: Callable[..., Iterable[Any]]
    if lengths is None:
        read, cut = open_rows(data), functools.partial(equal_microbatches, size=rows)
    else:
        buckets = Buckets(data, lengths, rows, job.batch_size)
        read, cut = buckets.reader(open_rows), buckets.microbatches
    for step in range(steps_done, job.steps):
        yield [read(*request) for request in cut(sampler.indices(step))]


def _with_scale(job: Job, began_in: int) -> Model:
    """Each use of the plan's `statistics_share` has an equal part. Whitening takes what is left."""
    plan, estimates = job.plan, assembly.estimates_scale(job.dataset)
    # In format 1, noisy metrics had a part too. The other statistics must be drawn as they were then.
    had_metrics = began_in == 1 and bool(job.settings.private_evaluation)
    share = 1 / max(1, sum([estimates, had_metrics, bool(job.settings.whiten)]))
    noise = plan.take_statistics(share) if plan and estimates else None
    model = assembly.with_scale(job.model, job.dataset, noise, job.key)
    if plan and had_metrics:
        plan.take_statistics(share).draw((2, 3 if model.task.scale else 2), 1)
    return model


def _on_features(job: Job, model: OnFeatures) -> tuple[OnFeatures, Dataset]:
    """The model with its whitening, if it has any, and the data as its head takes it."""
    features = job.features or assembly.extract(model, job.dataset)
    if not job.settings.whiten:
        return model, features
    model = assembly.with_whitening(model, features, job.plan, job.key)
    return model, assembly.whiten_rows(model, features)


def _chain(job: Job) -> optax.GradientTransformation:
    """Checkpoints name each array by its place in this chain, so the places must not change."""
    transforms = [job.plan.aggregate()] if job.plan else []
    transforms += [job.stage.transform if job.stage else optax.identity(), job.optimizer]
    if job.settings.ema_decay:
        transforms.append(average_weights(job.settings.ema_decay))
    return optax.chain(*transforms)


def _examples(job: Job, model: Model, dataset: Dataset) -> _Examples:
    settings, examples = job.settings, _Examples(dataset.train, model.loss)
    if settings.rows_per_user:
        random = host_generator(job.key, Stream.HOST)
        users = UserSource(Clients(dataset.train, np.asarray(dataset.users)), settings.rows_per_user, random)
        examples = _Examples(users, mean_loss(model.loss), generators=(random,))
    if settings.views:
        random = host_generator(job.key, Stream.VIEWS)
        augment = views.image_augmentation(settings.augmentations, of_users=bool(settings.users))
        loss = views.over_views(examples.loss, augment, settings.views)
        with_keys = functools.partial(views.keyed, random=random)
        examples = _Examples(examples.data, loss, with_keys, (*examples.generators, random))
    return examples


def _step_and_batches(
    job: Job,
    model: Model,
    dataset: Dataset,
    examples: _Examples,
    optimizer: optax.GradientTransformation,
    state: State,
    steps_done: int,
) -> tuple[Step, Iterator[Iterable[Any]], Settings]:
    """Also returns the settings, with any choices that were made to fit the device's memory."""
    plan, settings, prefetch = job.plan, job.settings, dataset.is_streamed
    rows = microbatches.usual_size(settings, dataset.train.inputs.shape[1:])
    lengths = microbatches.lengths_of_rows(model, dataset, settings)
    if plan and not rows and lengths is not None:
        rows = microbatches.size_in_buckets(job.batch_size)
    if plan and not rows:
        drawn = examples.with_keys(plan.batches(examples.data, prefetch=prefetch))
        whole_step = make_step(examples.loss, optimizer, donate=True, two_passes=settings.two_passes)
        return whole_step, ((*batch, *model.frozen) for batch in drawn), settings

    def make(two_passes: bool) -> MicrobatchStep:
        if plan:
            return make_microbatch_step(examples.loss, optimizer, plan.accumulate, model.frozen, two_passes)
        return make_ordinary_step(examples.loss, optimizer, model.frozen)

    def fitted(step: MicrobatchStep, rows: int, limit: int) -> int:
        read, nobody = open_reader(examples.data, dataset.exact_count), np.zeros(0, int)
        return microbatches.fitting_rows(
            lambda size: step.peak_bytes(state, *examples.with_keys([read(nobody, size)])), rows, limit
        )

    step = make(settings.two_passes)
    rows = min(rows or job.batch_size, plan.num_examples if plan else dataset.exact_count)
    if limit := microbatches.memory_limit(settings):
        try:
            rows = fitted(step, rows, limit)
        except microbatches.TooLargeError:
            if not (plan and settings.scan_layers) or settings.two_passes:
                raise
            step, settings = make(two_passes=True), dataclasses.replace(settings, two_passes=True)
            rows = fitted(step, rows, limit)
        settings = dataclasses.replace(settings, microbatch_size=rows, max_memory=None)
    batches: Iterable[Iterable[Batch]]
    if plan:
        batches = plan.microbatches(examples.data, rows, prefetch=prefetch, lengths=lengths)
    else:
        batches = shuffled_batches(job, examples.data, min(rows, job.batch_size), steps_done, lengths)
    return step, map(examples.with_keys, batches), settings
