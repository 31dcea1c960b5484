"""A conditional GAN of dense layers, whose per-example gradients have one position each."""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

NOISE_SIZE = 32


class Generator(nn.Module):
    """From `NOISE_SIZE` normals and a label to an example. Pixels come out between 0 and 1."""

    num_classes: int
    shape: tuple[int, ...]
    makes_pixels: bool
    widths: Sequence[int] = (128, 256)

    @nn.compact
    def __call__(self, noise: jax.Array, labels: jax.Array) -> jax.Array:
        x = jnp.concatenate(
            [noise, nn.Embed(self.num_classes, NOISE_SIZE, embedding_init=nn.initializers.normal(1))(labels)], axis=-1
        )
        for width in self.widths:
            x = nn.leaky_relu(nn.LayerNorm()(nn.Dense(width)(x)), 0.2)
        x = nn.Dense(math.prod(self.shape))(x).reshape(*labels.shape, *self.shape)
        return nn.sigmoid(x) if self.makes_pixels else x


class Discriminator(nn.Module):
    """The log odds that one example is real. Each class has its own last layer (Miyato and Koyama 2018)."""

    num_classes: int
    width: int = 128

    @nn.compact
    def __call__(self, inputs: jax.Array, label: jax.Array) -> jax.Array:
        hidden = nn.leaky_relu(
            nn.Dense(self.width)(inputs.ravel()) + nn.Embed(self.num_classes, self.width)(label), 0.2
        )
        return nn.Dense(1)(hidden)[0] + nn.Embed(self.num_classes, self.width)(label) @ hidden
