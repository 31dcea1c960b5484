"""Adam that does not mistake the noise for the gradients' size."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdp.errors import require_non_negative, require_positive, require_share
from jaxdp.gradients.analysis import trainable
from jaxdp.gradients.rounding import working_dtype
from jaxdp.transforms.checks import check_settings


class CorrectedAdamState(NamedTuple):
    steps: jax.Array
    first: Any
    second: Any
    noise: jax.Array  # the noise's variance, averaged as `second` is


def corrected_adam(
    learning_rate: optax.ScalarOrSchedule,
    noise_stddev: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> optax.GradientTransformation:
    """Adam with the noise's variance taken out of its second moment (Tang, Shpilevskiy and Lécuyer
    2024).

    What is left is held above its own standard error, so there is no floor to tune. With no noise
    it is Adam.

    Args:
        learning_rate, b1, b2, eps: as for `optax.adam`.
        noise_stddev: of each element of the aggregate's output. Pass `plan.noise_stddev`.

    Returns:
        An optax transform. It goes after the aggregate.

    Example:
        >>> adam = jaxdp.corrected_adam(0.1, noise_stddev=0.0)
        >>> round(float(adam.update(jnp.array(3.0), adam.init(jnp.zeros(())))[0]), 3)
        -0.1
    """
    check_settings(require_share, b1=b1, b2=b2)
    check_settings(require_positive, eps=eps)
    if not callable(noise_stddev):
        check_settings(require_non_negative, noise_stddev=noise_stddev)

    def init(params: optax.Params) -> CorrectedAdamState:
        zeros = jax.tree.map(lambda x: jnp.zeros_like(x, working_dtype(x.dtype)), trainable(params))
        return CorrectedAdamState(jnp.int32(0), zeros, zeros, jnp.float32(0))

    def update(
        updates: Any, state: CorrectedAdamState, params: Any = None
    ) -> tuple[Any, CorrectedAdamState]:
        stddev = jnp.float32(noise_stddev(state.steps) if callable(noise_stddev) else noise_stddev)
        first = optax.tree.update_moment(updates, state.first, b1, 1)
        second, noise = optax.tree.update_moment(
            (updates, stddev), (state.second, state.noise), b2, 2
        )
        steps = state.steps + 1
        squares, variance = optax.tree.bias_correction((second, noise), b2, steps)
        error = variance * jnp.sqrt(2 * (1 - b2) * (1 + b2**steps) / ((1 + b2) * (1 - b2**steps)))

        def scaled(mean: jax.Array, square: jax.Array) -> jax.Array:
            return mean / (jnp.sqrt(jnp.maximum(square - variance, error)) + eps)

        means = optax.tree.bias_correction(first, b1, steps)
        return jax.tree.map(scaled, means, squares), CorrectedAdamState(steps, first, second, noise)

    return optax.chain(
        optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate)
    )
