"""Llama's architecture: RMS norm, rotary positions, grouped queries and a gated MLP.

Mistral, Qwen and Gemma are dialects of it.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.models.attention import capped
from jaxdp.models.layers import (
    CausalAttention,
    Decoding,
    Linear,
    predict,
    through_blocks,
    token_losses,
    widen,
)


class Dialect(NamedTuple):
    """Where a model departs from Llama."""

    out_bias: bool | None = None  # of attention's last layer, if it differs from the others'
    norms_heads: bool = False  # whether queries and keys are normalised
    norms_outputs: bool = False  # and the outputs of attention and of the MLP
    uses_gelu: bool = False
    token_scale: float = 1
    query_scale: float = 1  # beside the usual one
    score_cap: float | None = None
    logit_cap: float | None = None
    window: int | None = None
    windowed: tuple[bool, ...] = ()  # for each layer
    windowed_frequencies: tuple[float, ...] | None = None


class Block(nn.Module):
    heads: int
    key_heads: int
    inner_width: int
    norm_epsilon: float
    attention_bias: bool
    mlp_bias: bool
    dtype: Any
    dialect: Dialect

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        turns: list[tuple[jax.Array, jax.Array]],
        decoding: Decoding | None,
        is_windowed: jax.Array | None = None,
    ) -> jax.Array:
        """`turns` has the angles' cosines and sines, and then any for the windowed layers."""
        dialect, (cos, sin), window = self.dialect, turns[0], None
        (_, _, length, half), width = cos.shape, x.shape[-1]
        if is_windowed is not None and dialect.window:
            cos, sin = (
                jnp.where(is_windowed, *pair) for pair in zip(turns[-1], turns[0], strict=True)
            )
            span = length if decoding is None else decoding.capacity
            window = jnp.where(is_windowed, dialect.window, span) if span > dialect.window else None
        normed = nn.RMSNorm(self.norm_epsilon, self.dtype)(x)

        def heads(count: int, name: str) -> jax.Array:
            packed = Linear(2 * half * count, self.attention_bias, self.dtype, name=name)(normed)
            packed = packed.reshape(-1, length, count, 2 * half)
            if dialect.norms_heads and name != "value":
                packed = nn.RMSNorm(self.norm_epsilon, self.dtype, name=f"{name}_norm")(packed)
            return packed.swapaxes(1, 2)

        def rotate(vectors: jax.Array) -> jax.Array:
            first, second = jnp.split(widen(vectors), 2, axis=-1)
            return jnp.concatenate(
                [first * cos - second * sin, second * cos + first * sin], -1
            ).astype(vectors.dtype)

        def output(inputs: jax.Array, has_bias: bool, name: str) -> jax.Array:
            found = widen(Linear(width, has_bias, self.dtype, name=name)(inputs))
            if dialect.norms_outputs:
                return nn.RMSNorm(self.norm_epsilon, name=f"{name}_norm")(found)
            return found

        queries, keys = rotate(heads(self.heads, "query")), rotate(heads(self.key_heads, "key"))
        if dialect.query_scale != 1:
            queries *= dialect.query_scale
        attended = CausalAttention(dialect.score_cap)(
            queries, keys, heads(self.key_heads, "value"), decoding, window
        )
        out_bias = self.attention_bias if dialect.out_bias is None else dialect.out_bias
        x += output(attended, out_bias, "out")
        normed = nn.RMSNorm(self.norm_epsilon, self.dtype)(x)
        gate, up = (
            Linear(self.inner_width, self.mlp_bias, self.dtype, name=name)(normed)
            for name in ("gate", "up")
        )
        activation = nn.gelu if dialect.uses_gelu else nn.silu
        return x + output(activation(gate) * up, self.mlp_bias, "down")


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
    dialect: Dialect = Dialect()

    @nn.compact
    def __call__(
        self, tokens: jax.Array, decoding: Decoding | None = None, labels: jax.Array | None = None
    ) -> jax.Array:
        initializer = nn.initializers.normal(0.02)
        embedding = nn.Embed(self.vocabulary, self.width, embedding_init=initializer, name="tokens")
        x = widen(embedding(tokens)).reshape(-1, self.width)
        dialect = self.dialect
        if dialect.token_scale != 1:
            x *= dialect.token_scale
        positions = jnp.arange(tokens.shape[-1])[None] if decoding is None else decoding.positions
        angles = [
            positions[:, None, :, None].astype(x.dtype) * jnp.array(one, x.dtype)[None, None, None]
            for one in filter(None, (self.frequencies, dialect.windowed_frequencies))
        ]
        turns = [(jnp.cos(one), jnp.sin(one)) for one in angles]
        sizes = self.heads, self.key_heads, self.inner_width
        biases = self.attention_bias, self.mlp_bias
        block = functools.partial(Block, *sizes, self.norm_epsilon, *biases, self.dtype, dialect)
        windowed = np.array(dialect.windowed) if any(dialect.windowed) else None
        x = through_blocks(
            block, self.layers, self.scan, self.remat, x, turns, decoding, each=windowed
        )
        head = (
            embedding.embedding
            if self.tied
            else self.param("head", initializer, (self.vocabulary, self.width))
        )
        x = nn.RMSNorm(self.norm_epsilon)(x)
        if labels is not None:
            return token_losses(x, head, labels, self.dtype, dialect.logit_cap)
        return capped(predict(x, head, tokens, decoding, self.dtype), dialect.logit_cap)
