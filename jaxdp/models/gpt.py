"""GPT-2's architecture, from our small model to the pretrained ones."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdp.models.layers import (
    CausalAttention,
    Decoding,
    Dropout,
    Linear,
    predict,
    through_blocks,
    token_losses,
    widen,
)


class Block(nn.Module):
    heads: int
    inner_width: int
    norm_epsilon: float
    dtype: Any
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, length: int, decoding: Decoding | None) -> jax.Array:
        def linear(features: int, name: str) -> Linear:
            return Linear(features, dtype=self.dtype, name=name)

        width = x.shape[-1]
        packed = linear(3 * width, "qkv")(nn.LayerNorm(self.norm_epsilon)(x))
        packed = packed.reshape(-1, length, 3 * self.heads, width // self.heads).swapaxes(1, 2)
        queries, keys, values = jnp.split(packed, 3, axis=1)
        drop = Dropout(self.dropout)
        x += drop(widen(linear(width, "out")(CausalAttention()(queries, keys, values, decoding))))
        inner = linear(self.inner_width, "up")(nn.LayerNorm(self.norm_epsilon)(x))
        return x + drop(widen(linear(width, "down")(nn.gelu(inner))))


class GPT(nn.Module):
    """GPT-2's architecture.

    It maps tokens of shape (..., length) to the logits of each one's successor.

    Given `labels` too, it returns their losses.

    Attributes:
        vocabulary, max_length: the number of tokens, and the longest row.
        width, layers: the model's size.
        dtype: that of its products.
        scan, remat: as for `load_language_model`.
        dropout: its rate, when the model is given a "dropout" key.

    Example:
        >>> outputs, _ = GPT(7, 4, 8, 1).init_with_output(jax.random.key(0), jnp.zeros((2, 4), int))
        >>> outputs.shape
        (2, 4, 7)
    """

    vocabulary: int
    max_length: int
    width: int = 128
    layers: int = 2
    heads: int = 4
    inner_width: int | None = None
    norm_epsilon: float = 1e-6
    tied: bool = True
    dtype: Any = None
    scan: bool = False
    remat: bool = False
    dropout: float = 0

    @nn.compact
    def __call__(
        self, tokens: jax.Array, decoding: Decoding | None = None, labels: jax.Array | None = None
    ) -> jax.Array:
        initializer = nn.initializers.normal(0.02)
        embedding = nn.Embed(self.vocabulary, self.width, embedding_init=initializer, name="tokens")
        positions = self.param("positions", initializer, (self.max_length, self.width))
        x, length = widen(embedding(tokens)), tokens.shape[-1]
        x += jnp.broadcast_to(
            widen(positions[:length] if decoding is None else positions[decoding.positions]),
            x.shape,
        )
        x = Dropout(self.dropout)(x.reshape(-1, self.width))
        block = functools.partial(
            Block,
            self.heads,
            self.inner_width or 4 * self.width,
            self.norm_epsilon,
            self.dtype,
            self.dropout,
        )
        x = through_blocks(block, self.layers, self.scan, self.remat, x, length, decoding)
        head = (
            embedding.embedding
            if self.tied
            else self.param("head", initializer, (self.vocabulary, self.width))
        )
        x = nn.LayerNorm(self.norm_epsilon)(x)
        if labels is not None:
            return token_losses(x, head, labels, self.dtype)
        return predict(x, head, tokens, decoding, self.dtype)
