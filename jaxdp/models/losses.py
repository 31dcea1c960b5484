"""The loss that the models train on."""

import jax
import optax


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The negative log-likelihood of each integer label."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)
