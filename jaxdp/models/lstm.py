"""A next-word model, as on a phone's keyboard."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class LSTM(nn.Module):
    """An input embedding, one LSTM layer, and an output embedding, which may be the same one."""

    vocabulary: int
    width: int = 64
    tied: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.width)
        hidden = jnp.asarray(nn.RNN(nn.OptimizedLSTMCell(self.width))(embed(tokens)))
        return embed.attend(hidden) if self.tied else nn.Dense(self.vocabulary)(hidden)
