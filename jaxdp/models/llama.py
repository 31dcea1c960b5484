"""Llama's architecture: RMS norm, rotary positions, grouped queries and a gated MLP."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdp.models.layers import (
    CausalAttention,
    Decoding,
    Linear,
    predict,
    through_blocks,
    token_losses,
    widen,
)


class Block(nn.Module):
    heads: int
    key_heads: int
    inner_width: int
    norm_epsilon: float
    attention_bias: bool
    mlp_bias: bool
    dtype: Any

    @nn.compact
    def __call__(
        self, x: jax.Array, cos: jax.Array, sin: jax.Array, decoding: Decoding | None
    ) -> jax.Array:
        (_, _, length, half), width = cos.shape, x.shape[-1]
        normed = nn.RMSNorm(self.norm_epsilon, self.dtype)(x)

        def heads(count: int, name: str) -> jax.Array:
            packed = Linear(2 * half * count, self.attention_bias, self.dtype, name=name)(normed)
            return packed.reshape(-1, length, count, 2 * half).swapaxes(1, 2)

        def rotate(vectors: jax.Array) -> jax.Array:
            first, second = jnp.split(widen(vectors), 2, axis=-1)
            return jnp.concatenate(
                [first * cos - second * sin, second * cos + first * sin], -1
            ).astype(vectors.dtype)

        queries, keys = rotate(heads(self.heads, "query")), rotate(heads(self.key_heads, "key"))
        attended = CausalAttention()(queries, keys, heads(self.key_heads, "value"), decoding)
        x += widen(Linear(width, self.attention_bias, self.dtype, name="out")(attended))
        normed = nn.RMSNorm(self.norm_epsilon, self.dtype)(x)
        gate, up = (
            Linear(self.inner_width, self.mlp_bias, self.dtype, name=name)(normed)
            for name in ("gate", "up")
        )
        return x + widen(Linear(width, self.mlp_bias, self.dtype, name="down")(nn.silu(gate) * up))


class Llama(nn.Module):
    """Called like `GPT`. Each pair of a head's coordinates turns at one of `frequencies`."""

    vocabulary: int
    max_length: int
    width: int
    layers: int
    heads: int
    key_heads: int
    inner_width: int
    frequencies: tuple[float, ...]
    norm_epsilon: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tied: bool = True
    dtype: Any = None
    scan: bool = False
    remat: bool = False

    @nn.compact
    def __call__(
        self, tokens: jax.Array, decoding: Decoding | None = None, labels: jax.Array | None = None
    ) -> jax.Array:
        initializer = nn.initializers.normal(0.02)
        embedding = nn.Embed(self.vocabulary, self.width, embedding_init=initializer, name="tokens")
        x = widen(embedding(tokens)).reshape(-1, self.width)
        positions = jnp.arange(tokens.shape[-1])[None] if decoding is None else decoding.positions
        angles = (
            positions[:, None, :, None].astype(x.dtype)
            * jnp.array(self.frequencies, x.dtype)[None, None, None]
        )
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        sizes = self.heads, self.key_heads, self.inner_width
        block = functools.partial(
            Block, *sizes, self.norm_epsilon, self.attention_bias, self.mlp_bias, self.dtype
        )
        x = through_blocks(block, self.layers, self.scan, self.remat, x, cos, sin, decoding)
        head = (
            embedding.embedding
            if self.tied
            else self.param("head", initializer, (self.vocabulary, self.width))
        )
        x = nn.RMSNorm(self.norm_epsilon)(x)
        if labels is not None:
            return token_losses(x, head, labels, self.dtype)
        return predict(x, head, tokens, decoding, self.dtype)
