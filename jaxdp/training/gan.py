"""Builds a conditional DP-GAN's step (Bie, Kamath and Zhang 2023), and scores it by its samples.

Only the discriminator sees real rows. The generator learns from it, which costs no more privacy.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdp.data.dataset import Dataset, Split
from jaxdp.devices.hosts import on_every_host
from jaxdp.models.model import as_floats
from jaxdp.training.config import GANConfig
from jaxdp.training.evaluation import tally_rows
from jaxdp.training.gan_model import GAN
from jaxdp.training.job import Job, Training, prepare
from jaxdp.training.optimizers import rate_schedule
from jaxdp.training.outcome import Outcome
from jaxdp.training.settings import Settings
from jaxdp.training.step import State, Step, StepInfo, make_step
from jaxdp.training.supervised import unplanned_batches
from jaxdp.transforms.aggregate import mean_over_examples
from jaxdp.transforms.averaging import average_weights, averaged_weights
from jaxdp.transforms.keys import Stream, host_generator, stream_key

_GENERATOR_RATE, _GENERATOR_DECAY = 2e-3, 0.99
_SAMPLES_AT_ONCE, _JUDGED_SAMPLES = 1000, 20_000
_JUDGE = Settings(model="mlp", mechanism="none", epochs=3)


def start(job: Job, steps_done: int, fit_classifier: Callable[[Job], Outcome]) -> Training:
    """`fit_classifier` trains the model that judges the samples."""
    model, config = job.wrapper.model(job.model, job.config), job.config
    assert isinstance(model, GAN)
    assert config.gan
    step, state = _step_and_state(job, model, config.gan)
    if job.plan:
        batches = job.plan.batches(job.dataset.train)
    else:
        batches = itertools.chain.from_iterable(
            unplanned_batches(job, job.dataset.train, config.optimizer.batch_size, steps_done)
        )
    numbered = ((done, *batch) for done, batch in enumerate(batches, steps_done + 1))

    def weights(state: State) -> Any:
        params, opt_state = state
        generator = averaged_weights(params["generator"], opt_state["generator"])
        return job.wrapper.weights(params | {"generator": generator}, state)

    def tally(params: Any) -> np.ndarray:
        samples, test = _sample(job, _JUDGED_SAMPLES, params), job.dataset.held_out
        if not np.isfinite(samples.inputs).all():
            return np.tile([[0], [np.nan], [1]], len(test.labels))
        # The judge sees samples alone until it is trained.
        data = Dataset(samples, Split(*(column[:1] for column in samples)), job.dataset.num_classes)
        judge = fit_classifier(prepare(_JUDGE, data, 0, evaluations=1))
        return tally_rows(judge.model, judge.params, test, data.num_classes)

    samples = functools.partial(_sample, job, config.gan.num_samples)
    return Training(step, state, numbered, config, model, weights, tally, samples=samples)


def _step_and_state(job: Job, model: GAN, config: GANConfig) -> tuple[Step, State]:
    fakes, turns = config.fake_batch_size, config.discriminator_steps
    private = optax.chain(job.plan.aggregate() if job.plan else mean_over_examples(), job.optimizer)
    # A generator that outlasts the discriminator's cooldown collapses onto its blind spots.
    rate = rate_schedule(job.config.optimizer, _GENERATOR_RATE, job.steps // turns)
    public = optax.chain(optax.adam(rate, b1=0.5), average_weights(_GENERATOR_DECAY))
    root = jax.random.wrap_key_data(stream_key(job.key, Stream.FAKES), impl="threefry2x32")

    def update(grads: Any, *rest: Any) -> Any:
        return private.update(grads.with_public_rows(fakes), *rest)

    @jax.jit
    def train_discriminator(
        state: State, generator: Any, key: jax.Array, real: Any, mask: jax.Array
    ) -> Any:
        # Fakes are clipped too, or they would outweigh the real rows. Their number does not follow
        # the draw's.
        real_rows = real._replace(inputs=as_floats(real.inputs)), jnp.ones(len(mask)), mask
        fake_rows = model.generate(generator, key, fakes), -jnp.ones(fakes), jnp.ones(fakes, bool)
        batch, signs, mask = jax.tree.map(
            lambda *parts: jnp.concatenate(parts), real_rows, fake_rows
        )
        step = make_step(
            model.discriminator_loss, optax.GradientTransformation(private.init, update)
        )
        return step(state, (batch, signs), mask)

    @jax.jit
    def train_generator(state: State, discriminator: Any, key: jax.Array) -> State:
        def loss(generator: Any) -> jax.Array:
            fake = model.generate(generator, key, fakes)
            return jax.vmap(
                lambda one: model.discriminator_loss(discriminator, (one, jnp.int32(1)))
            )(fake).mean()

        params, opt_state = state
        updates, opt_state = public.update(jax.grad(loss)(params), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    def step(state: State, done: int, real: Split, mask: jax.Array) -> tuple[State, StepInfo]:
        generator, discriminator = (
            (state[0][name], state[1][name]) for name in ("generator", "discriminator")
        )
        key = jax.random.fold_in(root, 2 * done)
        discriminator, info = train_discriminator(discriminator, generator[0], key, real, mask)
        if done % turns == 0:
            generator = train_generator(
                generator, discriminator[0], jax.random.fold_in(root, 2 * done + 1)
            )
        params = {"generator": generator[0], "discriminator": discriminator[0]}
        return (params, {"generator": generator[1], "discriminator": discriminator[1]}), info

    optimizers = {"generator": public, "discriminator": private}
    return step, (
        job.initial,
        {name: one.init(job.initial[name]) for name, one in optimizers.items()},
    )


def _sample(job: Job, count: int, params: Any) -> Split:
    """In the data's own type."""
    model: Any = job.model
    generator = on_every_host(params["generator"])
    seeds = host_generator(job.key, Stream.FAKES).integers(
        2**31, size=-(-count // _SAMPLES_AT_ONCE)
    )

    def part(seed: int) -> Split:
        inputs, labels = jax.device_get(
            model.generate(generator, jax.random.key(seed), _SAMPLES_AT_ONCE)
        )
        return Split(
            np.rint(255 * inputs).astype(np.uint8) if model.module.makes_pixels else inputs, labels
        )

    return Split(
        *(np.concatenate(column)[:count] for column in zip(*map(part, seeds), strict=True))
    )
