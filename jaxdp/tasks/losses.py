"""How well logits fit integer labels."""

import jax
import jax.numpy as jnp
import optax


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The negative log-likelihood of each integer label.

    Args:
        logits: (..., classes).
        labels: (...). A negative one is padding, and costs 0.

    Returns:
        A loss for each label.

    Example:
        >>> losses = cross_entropy(jnp.zeros((2, 2)), jnp.array([1, -1]))
        >>> [round(loss, 2) for loss in losses.tolist()]
        [0.69, 0.0]
    """
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return jnp.where(labels >= 0, losses, 0)


def mean_over_labels(losses: jax.Array, labels: jax.Array) -> jax.Array:
    """The mean of the losses whose labels are not padding, or 0 if all are."""
    return losses.sum() / jnp.maximum((labels >= 0).sum(dtype=losses.dtype), 1)


def label_log_odds(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """log(p / (1 − p)) for the probability p of each label."""
    right = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    return logits.sum(axis=-1, where=right) - jax.nn.logsumexp(logits, axis=-1, where=~right)
