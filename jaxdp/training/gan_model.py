"""A conditional GAN's two networks, fitted to a data set's shape."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.limits import check_size
from jaxdp.errors import InputError
from jaxdp.models.gan import NOISE_SIZE, Discriminator, Generator
from jaxdp.models.model import Model, as_floats
from jaxdp.training.config import GANConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class GAN(Model):
    """`module` is the generator."""

    discriminator: Discriminator
    prior: tuple[float, ...]

    def init(self, key: jax.Array, inputs: Any) -> Any:
        first, second = jax.random.split(key)
        return {
            "generator": jax.jit(self.module.init)(first, jnp.zeros(NOISE_SIZE), jnp.int32(0))[
                "params"
            ],
            "discriminator": jax.jit(self.discriminator.init)(
                second, as_floats(inputs[0]), jnp.int32(0)
            )["params"],
        }

    @functools.partial(jax.jit, static_argnums=(0, 3))
    def generate(self, generator: Any, key: jax.Array, count: int) -> Split:
        label_key, noise_key = jax.random.split(key)
        labels = jax.random.choice(label_key, len(self.prior), (count,), p=jnp.array(self.prior))
        inputs: Any = self.module.apply(
            {"params": generator}, jax.random.normal(noise_key, (count, NOISE_SIZE)), labels
        )
        return Split(inputs, labels)  # type: ignore[arg-type]

    def discriminator_loss(self, discriminator: Any, row: tuple[Split, jax.Array]) -> jax.Array:
        """The discriminator's loss on one example, for a sign of 1 if it is real and −1 if not."""
        example, sign = row
        return jax.nn.softplus(
            -sign * jnp.asarray(self.discriminator.apply({"params": discriminator}, *example))
        )


def build_gan(config: GANConfig, dataset: Dataset) -> GAN:
    inputs, classes, prior = dataset.train.inputs, dataset.num_classes, config.label_prior
    if dataset.is_text:
        raise InputError(
            "--model=gan makes rows of numbers with one label each, and not text. Use --model=gpt."
        )
    if dataset.table:
        raise InputError(
            "--model=gan makes arrays of numbers, and no table. Give an .npz file or images."
        )
    if prior and (
        len(prior) != classes or not all(0 <= share < np.inf for share in prior) or not any(prior)
    ):
        raise InputError(
            f"label_prior does not fit. Give {classes} weights of 0 or more, one for each class."
        )
    check_size(
        f"--num_samples={config.num_samples}",
        config.num_samples * inputs[0].nbytes,
        fix="Ask for fewer",
    )
    weights = np.array(prior or [1] * classes, float)
    generator = Generator(classes, inputs.shape[1:], inputs.dtype == np.uint8)
    return GAN(
        generator,
        discriminator=Discriminator(classes),
        prior=tuple((weights / weights.sum()).tolist()),
    )
