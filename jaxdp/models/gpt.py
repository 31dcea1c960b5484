"""A small GPT whose output layer is its token embedding."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array, length: int) -> jax.Array:
        width = x.shape[-1]
        packed = nn.Dense(3 * width, name="qkv")(nn.LayerNorm()(x)).reshape(
            -1, length, 3 * self.heads, width // self.heads
        )
        queries, keys, values = jnp.split(packed.swapaxes(-2, -3), 3, axis=-3)
        scores = queries @ keys.swapaxes(-1, -2) * queries.shape[-1] ** -0.5
        causal = jnp.broadcast_to(jnp.tri(length, dtype=bool), scores.shape)
        attended = nn.softmax(jnp.where(causal, scores, -jnp.inf)) @ values
        x += nn.Dense(width, name="out")(attended.swapaxes(-2, -3).reshape(x.shape))
        return x + nn.Dense(width, name="down")(nn.gelu(nn.Dense(4 * width, name="up")(nn.LayerNorm()(x))))


class GPT(nn.Module):
    """Maps tokens of shape (..., length) to the logits of each one's successor."""

    vocabulary: int
    max_length: int
    width: int = 128
    layers: int = 2
    heads: int = 4

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        initializer = nn.initializers.normal(0.02)
        embedding = nn.Embed(self.vocabulary, self.width, embedding_init=initializer, name="tokens")
        positions = self.param("positions", initializer, (self.max_length, self.width))
        x, length = embedding(tokens), tokens.shape[-1]
        x += jnp.broadcast_to(positions[:length], x.shape)
        x = x.reshape(-1, self.width)  # with a row per token, XLA needs no transpose for the weights' gradients
        for _ in range(self.layers):
            x = Block(self.heads)(x, length)
        return embedding.attend(nn.LayerNorm()(x)).reshape(*tokens.shape, self.vocabulary)
