"""A next-word model, as on a phone's keyboard."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class LSTM(nn.Module):
    """An input embedding, LSTM layers, and an output embedding, which may be the same one.

    Attributes:
        vocabulary: the number of tokens.
        width, layers: the model's size.
        tied: whether both embeddings are one array.

    Example:
        >>> outputs, _ = LSTM(7, 8).init_with_output(jax.random.key(0), jnp.zeros((2, 4), int))
        >>> outputs.shape
        (2, 4, 7)
    """

    vocabulary: int
    width: int = 64
    tied: bool = False
    layers: int = 1

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.width)
        hidden = embed(tokens)
        for _ in range(self.layers):
            hidden = jnp.asarray(nn.RNN(nn.OptimizedLSTMCell(self.width))(hidden))
        return embed.attend(hidden) if self.tied else nn.Dense(self.vocabulary)(hidden)
