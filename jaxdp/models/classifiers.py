"""Classifiers: linear, MLP, three CNNs and group-norm ResNets."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdp.models.pooling import max_pool


def _flatten(x: jax.Array, rank: int) -> jax.Array:
    return x.reshape(*x.shape[: x.ndim - rank], -1)


class Linear(nn.Module):
    """Logistic regression on the last `input_rank` axes."""

    num_classes: int
    input_rank: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros)(
            _flatten(x, self.input_rank)
        )


class MLP(nn.Module):
    """Dense layers with ReLU between them, on the last `input_rank` axes.

    Attributes:
        num_classes: the number of logits.
        input_rank: the axes of one example.
        widths: of the hidden layers.

    Example:
        >>> outputs, _ = MLP(3).init_with_output(jax.random.key(0), jnp.zeros((2, 5)))
        >>> outputs.shape
        (2, 3)
    """

    num_classes: int
    input_rank: int = 1
    widths: Sequence[int] = (128,)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = _flatten(x, self.input_rank)
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.num_classes)(x)


class CNN(nn.Module):
    """Tramèr and Boneh's (2021) tanh network for 28×28 images. It needs at least 16×16.

    Attributes:
        num_classes: the number of logits.

    Example:
        >>> outputs, _ = CNN(3).init_with_output(jax.random.key(0), jnp.zeros((2, 16, 16, 1)))
        >>> outputs.shape
        (2, 3)
    """

    num_classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = max_pool(jnp.tanh(nn.Conv(16, (8, 8), strides=2, padding=2)(x)), 1)
        x = max_pool(jnp.tanh(nn.Conv(32, (4, 4), strides=2, padding="VALID")(x)), 1)
        x = jnp.tanh(nn.Dense(32)(_flatten(x, 3)))
        return nn.Dense(self.num_classes)(x)


class NormCNN(nn.Module):
    """Two convolutions, each normalised over its channels, and no hidden dense layer.

    It needs at least 16×16.
    """

    num_classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width, size, stride, padding in (16, 6, 2, 2), (32, 3, 1, 0):
            x = nn.relu(max_pool(nn.Conv(width, (size, size), stride, padding)(x), stride))
            # The large epsilon keeps a blank background from being scaled up.
            x = nn.LayerNorm(1e-2, use_bias=False, use_scale=False)(x)
        return nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros)(_flatten(x, 3))


class DeepCNN(nn.Module):
    """Tramèr and Boneh's six-layer tanh network for 32×32 images. It needs at least 8×8.

    Attributes:
        num_classes: the number of logits.
        widths: the channels of each pair of layers.

    Example:
        >>> images = jnp.zeros((2, 8, 8, 1))
        >>> outputs, _ = DeepCNN(3, [4]).init_with_output(jax.random.key(0), images)
        >>> outputs.shape
        (2, 3)
    """

    num_classes: int
    widths: Sequence[int] = (32, 64, 128)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.widths:
            x = jnp.tanh(nn.Conv(width, (3, 3))(x))
            x = max_pool(jnp.tanh(nn.Conv(width, (3, 3))(x)), 2)
        x = jnp.tanh(nn.Dense(128)(_flatten(x, 3)))
        return nn.Dense(self.num_classes)(x)


class ResNet(nn.Module):
    """A pre-activation ResNet with group norm, which unlike batch norm keeps examples apart."""

    num_classes: int
    widths: Sequence[int] = (16, 32, 64)
    blocks_per_stage: int = 1
    groups: int = 8
    standardized: bool = False
    stem: int = 16

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch_shape = x.shape[:-3]
        convolve = _convolve_standardized if self.standardized else None
        conv = functools.partial(nn.Conv, use_bias=False, conv_general_dilated=convolve)
        x = conv(min(self.widths[0], self.stem), (3, 3))(x.reshape(-1, *x.shape[-3:]))
        for stage, width in enumerate(self.widths):
            for block in range(self.blocks_per_stage):
                stride = 2 if stage > 0 and block == 0 else 1
                y = conv(width, (3, 3), stride)(self._activate(x))
                y = conv(width, (3, 3))(self._activate(y))
                x = y + (x if x.shape == y.shape else conv(width, (1, 1), stride)(x))
        return nn.Dense(self.num_classes)(self._activate(x).mean(axis=(1, 2))).reshape(
            *batch_shape, -1
        )

    @nn.nowrap
    def _activate(self, x: jax.Array) -> jax.Array:
        return nn.relu(nn.GroupNorm(math.gcd(x.shape[-1], self.groups))(x))


class ResNet18(ResNet):
    widths: Sequence[int] = (64, 128, 256, 512)
    blocks_per_stage: int = 2
    stem: int = 64


class WideResNet(ResNet):
    """WRN-16-4 as De et al. (2022) train it privately: with 16 groups, and standardised weights.

    Attributes:
        num_classes: the number of logits.
        widths, blocks_per_stage: each stage's channels, and its depth.

    Example:
        >>> images = jnp.zeros((2, 32, 32, 3))
        >>> shapes = jax.eval_shape(WideResNet(10).init, jax.random.key(0), images)
        >>> round(optax.tree.size(shapes) / 1e6, 1)
        2.7
    """

    widths: Sequence[int] = (64, 128, 256)
    blocks_per_stage: int = 2
    groups: int = 16
    standardized: bool = True


class WideResNet40(WideResNet):
    blocks_per_stage: int = 6


def _convolve_standardized(
    x: jax.Array, kernel: jax.Array, *arguments: Any, **options: Any
) -> jax.Array:
    """Each filter is given mean 0 and norm 1 (Qiao et al. 2019)."""
    centred = kernel - kernel.mean(axis=(0, 1, 2))
    unit = centred * jax.lax.rsqrt(jnp.square(centred).sum(axis=(0, 1, 2)) + 1e-8)
    return jax.lax.conv_general_dilated(x, unit, *arguments, **options)
