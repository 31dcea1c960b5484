"""The optimizers that `--optimizer` and `--schedule` name."""

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxdp.plan.plan import Plan
from jaxdp.training.settings import Settings
from jaxdp.transforms.adam import corrected_adam


def cooldown(peak: float, steps: ArrayLike) -> optax.Schedule:
    """An even rate that falls to 0 over the last fifth of `steps`, which may be traced."""
    # For the same distance travelled, an even rate gathers the least noise, so decay comes late.
    return lambda count: peak * jnp.clip((steps - count) / jnp.maximum(jnp.asarray(steps) // 5, 1), 0, 1)


def build_optimizer(settings: Settings, steps: ArrayLike, plan: Plan | None = None) -> optax.GradientTransformation:
    """What follows the aggregate, for resolved settings."""
    peak = float(settings.learning_rate or 0)
    rate = cooldown(peak, steps) if settings.schedule == "cooldown" else peak
    if settings.optimizer == "sgd":
        return optax.sgd(rate, momentum=0.9)
    b1 = 0.5 if settings.model == "gan" else 0.9  # a discriminator's target moves
    return (
        corrected_adam(rate, plan.noise_stddev, b1) if plan and settings.optimizer != "adam" else optax.adam(rate, b1)
    )
