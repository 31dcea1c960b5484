"""A conditional GAN of dense layers.

Images are made and judged coarsely, since each weight gathers noise.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

NOISE_SIZE = 32
# The gain gives a label as much say in a clipped gradient as the inputs have.
_MOST_SIDE, _LABEL_GAIN = 16, 5


def _cells(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Along each axis, how many values make a coarse one."""
    sides = 2 if len(shape) in (2, 3) else 0
    return tuple(
        math.ceil(length / _MOST_SIDE) if axis < sides else 1 for axis, length in enumerate(shape)
    )


class Generator(nn.Module):
    """From `NOISE_SIZE` normals and a label to an example. Pixels come out between 0 and 1."""

    num_classes: int
    shape: tuple[int, ...]
    makes_pixels: bool
    width: int = 256

    @nn.compact
    def __call__(self, noise: jax.Array, labels: jax.Array) -> jax.Array:
        coarse = [
            math.ceil(length / cell)
            for length, cell in zip(self.shape, _cells(self.shape), strict=True)
        ]
        embed = nn.Embed(self.num_classes, self.width, embedding_init=nn.initializers.normal(0.2))
        hidden = nn.leaky_relu(nn.Dense(self.width)(noise) + embed(labels), 0.2)
        x = nn.Dense(math.prod(coarse))(hidden).reshape(*labels.shape, *coarse)
        x = jax.image.resize(x, (*labels.shape, *self.shape), "linear")
        return nn.sigmoid(x - 1) if self.makes_pixels else x


class Discriminator(nn.Module):
    """The log odds that one example is real. Each class has its own last layer (Miyato and Koyama
    2018).
    """

    num_classes: int
    width: int = 128

    @nn.compact
    def __call__(self, x: jax.Array, label: jax.Array) -> jax.Array:
        for axis, cell in enumerate(_cells(x.shape)):
            padded = jnp.pad(
                x, [(0, -length % cell * (axis == other)) for other, length in enumerate(x.shape)]
            )
            x = padded.reshape(*x.shape[:axis], -1, cell, *x.shape[axis + 1 :]).sum(
                axis + 1
            ) / math.sqrt(cell)
        shift, last = (nn.Embed(self.num_classes, self.width)(label) for _ in range(2))
        hidden = nn.leaky_relu(nn.Dense(self.width)(x.ravel()) + _LABEL_GAIN * shift, 0.2)
        return nn.Dense(1)(hidden)[0] + last @ hidden
