"""The optimizers that `--optimizer` and `--schedule` name."""

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxdp.training.settings import Settings


def cooldown(peak: float, steps: ArrayLike) -> optax.Schedule:
    """An even rate that falls to 0 over the last fifth of `steps`, which may be traced."""
    # For the same distance travelled, an even rate gathers the least noise, so decay comes late.
    return lambda count: peak * jnp.clip((steps - count) / jnp.maximum(jnp.asarray(steps) // 5, 1), 0, 1)


def build_optimizer(settings: Settings, steps: ArrayLike) -> optax.GradientTransformation:
    """What follows the aggregate, for resolved settings."""
    peak = float(settings.learning_rate or 0)
    rate = cooldown(peak, steps) if settings.schedule == "cooldown" else peak
    return optax.adam(rate) if settings.optimizer == "adam" else optax.sgd(rate, momentum=0.9)
