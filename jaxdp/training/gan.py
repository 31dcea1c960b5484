"""Trains a conditional DP-GAN (Bie, Kamath and Zhang 2023), and scores it by a classifier of its samples."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.limits import check_size
from jaxdp.devices.hosts import on_every_host
from jaxdp.errors import InputError
from jaxdp.models.gan import NOISE_SIZE, Discriminator, Generator
from jaxdp.models.model import Model, as_floats
from jaxdp.training.evaluation import fit_of_rows
from jaxdp.training.optimizers import rate_schedule
from jaxdp.training.outcome import Outcome
from jaxdp.training.run import Run
from jaxdp.training.settings import Settings
from jaxdp.training.step import State, Step, StepInfo, make_step
from jaxdp.transforms.aggregate import mean_over_examples
from jaxdp.transforms.averaging import average_weights, averaged_weights
from jaxdp.transforms.keys import Key, Stream, host_generator, stream_key

_GENERATOR_RATE, _GENERATOR_DECAY = 2e-3, 0.99
_SAMPLES_AT_ONCE, _JUDGED_SAMPLES = 1000, 20_000
_JUDGE = Settings("mlp", "none", epochs=3)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GAN(Model):
    """`module` is the generator."""

    discriminator: Discriminator
    prior: tuple[float, ...]

    def init(self, key: jax.Array, inputs: Any) -> Any:
        first, second = jax.random.split(key)
        return {
            "generator": jax.jit(self.module.init)(first, jnp.zeros(NOISE_SIZE), jnp.int32(0))["params"],
            "discriminator": jax.jit(self.discriminator.init)(second, as_floats(inputs[0]), jnp.int32(0))["params"],
        }

    @functools.partial(jax.jit, static_argnums=(0, 3))
    def generate(self, generator: Any, key: jax.Array, count: int) -> Split:
        label_key, noise_key = jax.random.split(key)
        labels = jax.random.choice(label_key, len(self.prior), (count,), p=jnp.array(self.prior))
        inputs: Any = self.module.apply(
            {"params": generator}, jax.random.normal(noise_key, (count, NOISE_SIZE)), labels
        )
        return Split(inputs, labels)  # type: ignore[arg-type]

    def surprise(self, discriminator: Any, row: tuple[Split, jax.Array]) -> jax.Array:
        """The discriminator's loss on one example, for a sign of 1 if it is real and −1 if not."""
        example, sign = row
        return jax.nn.softplus(-sign * jnp.asarray(self.discriminator.apply({"params": discriminator}, *example)))


class GANRun(Run):
    """Only the discriminator sees real rows. The generator learns from it, which costs no more privacy."""

    evaluations = 2  # each trains a classifier

    def __init__(self, settings: Settings, dataset: Dataset, seed: Key | None = None, **known: Any) -> None:
        super().__init__(settings, dataset, seed, **known)
        if (turns := self.settings.discriminator_steps or 0) > self.steps:
            raise InputError(f"discriminator_steps={turns} is past the run's {self.steps} steps. Give more epochs.")

    def build(self) -> GAN:
        inputs, classes, prior = self.dataset.train.inputs, self.dataset.num_classes, self.settings.label_prior
        if self.dataset.is_text:
            raise InputError("model=gan makes rows of numbers with one label each, and not text. Use model=gpt.")
        if self.dataset.table:
            raise InputError("model=gan makes arrays of numbers, and no table. Give an .npz file or images.")
        if prior and (len(prior) != classes or not all(0 <= share < np.inf for share in prior) or not any(prior)):
            raise InputError(f"label_prior does not fit. Give {classes} weights of 0 or more, one for each class.")
        samples = self.settings.num_samples or 0
        check_size(f"num_samples={samples}", samples * inputs[0].nbytes, fix="Ask for fewer")
        weights = np.array(prior or [1] * classes, float)
        generator = Generator(classes, inputs.shape[1:], inputs.dtype == np.uint8)
        return GAN(generator, discriminator=Discriminator(classes), prior=tuple((weights / weights.sum()).tolist()))

    def start(self) -> tuple[Step, State, Iterator[Iterable[Any]]]:
        model: Any = self.wrapped(self.model)
        count, turns = int(self.settings.fake_batch_size or 0), int(self.settings.discriminator_steps or 0)
        critic = optax.chain(self.plan.aggregate() if self.plan else mean_over_examples(), self.optimizer())
        # A generator that outlasts the discriminator's cooldown collapses onto its blind spots.
        rate = rate_schedule(self.settings, _GENERATOR_RATE, self.steps // turns)
        forger = optax.chain(optax.adam(rate, b1=0.5), average_weights(_GENERATOR_DECAY))
        root = jax.random.wrap_key_data(stream_key(self.seed, Stream.FAKES), impl="threefry2x32")

        def update(grads: Any, *rest: Any) -> Any:
            return critic.update(grads.with_public_rows(count), *rest)

        @jax.jit
        def criticise(state: State, generator: Any, key: jax.Array, real: Split, mask: jax.Array) -> Any:
            # Fakes are clipped too, or they would outweigh the real rows. Their number does not follow the draw's.
            fake = model.generate(generator, key, count)
            reals = real._replace(inputs=as_floats(real.inputs)), jnp.ones(len(mask)), mask  # type: ignore[arg-type]
            fakes = fake, -jnp.ones(count), jnp.ones(count, bool)
            batch, signs, mask = jax.tree.map(lambda *parts: jnp.concatenate(parts), reals, fakes)
            return make_step(model.surprise, optax.GradientTransformation(critic.init, update))(
                state, (batch, signs), mask
            )

        @jax.jit
        def forge(state: State, discriminator: Any, key: jax.Array) -> State:
            def loss(generator: Any) -> jax.Array:
                fake = model.generate(generator, key, count)
                return jax.vmap(lambda one: model.surprise(discriminator, (one, 1)))(fake).mean()

            updates, opt_state = forger.update(jax.grad(loss)(state[0]), state[1], state[0])
            return optax.apply_updates(state[0], updates), opt_state

        def step(state: State, done: int, real: Split, mask: jax.Array) -> tuple[State, StepInfo]:
            generator, discriminator = ((state[0][name], state[1][name]) for name in ("generator", "discriminator"))
            discriminator, info = criticise(discriminator, generator[0], jax.random.fold_in(root, 2 * done), real, mask)
            if done % turns == 0:
                generator = forge(generator, discriminator[0], jax.random.fold_in(root, 2 * done + 1))
            params, opt_state = (
                {"generator": g, "discriminator": d} for g, d in zip(generator, discriminator, strict=True)
            )
            return (params, opt_state), info

        opt_state = {
            name: one.init(self.initial[name]) for name, one in (("generator", forger), ("discriminator", critic))
        }
        data = self.dataset.train
        batches = (
            self.plan.batches(data)
            if self.plan
            else itertools.chain.from_iterable(self._shuffled_batches(data, self._batch_size))
        )
        return (
            step,
            (self.initial, opt_state),
            ((done, *batch) for done, batch in enumerate(batches, self.steps_before + 1)),
        )

    def released(self, state: State) -> Any:
        return state[0] | {"generator": averaged_weights(state[0]["generator"], state[1]["generator"])}

    def fit(self, params: Any) -> np.ndarray:
        samples, test = self.sample(params, _JUDGED_SAMPLES), self.dataset.held_out
        if not np.isfinite(samples.inputs).all():
            return np.tile([[0], [np.nan], [1]], len(test.labels))
        # The judge sees samples alone until it is trained.
        judge = Run(_JUDGE, Dataset(samples, Split(*(column[:1] for column in samples)), self.dataset.num_classes), 0)
        judge.evaluations = 1
        return fit_of_rows(judge.model, judge.train().params, test, self.dataset.num_classes)

    def train(self, *arguments: Any, **options: Any) -> Outcome:
        outcome = super().train(*arguments, **options)
        return dataclasses.replace(outcome, samples=self.sample(outcome.params, int(self.settings.num_samples or 0)))

    def sample(self, params: Any, count: int) -> Split:
        """In the data's own type."""
        model: Any = self.model
        generator = on_every_host(params["generator"])
        seeds = host_generator(self.seed, Stream.FAKES).integers(2**31, size=-(-count // _SAMPLES_AT_ONCE))

        def part(seed: int) -> Split:
            inputs, labels = jax.device_get(model.generate(generator, jax.random.key(seed), _SAMPLES_AT_ONCE))
            return Split(np.rint(255 * inputs).astype(np.uint8) if model.module.makes_pixels else inputs, labels)

        return Split(*(np.concatenate(column)[:count] for column in zip(*map(part, seeds), strict=True)))


def make_run(settings: Settings, dataset: Dataset, seed: Key | None, **known: Any) -> Run:
    return (GANRun if settings.model == "gan" else Run)(settings, dataset, seed, **known)
