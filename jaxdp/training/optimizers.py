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


def rate_schedule(settings: Settings, peak: float, steps: ArrayLike) -> optax.ScalarOrSchedule:
    return cooldown(peak, steps) if settings.schedule == "cooldown" else peak


def build_optimizer(settings: Settings, steps: ArrayLike, plan: Plan | None = None) -> optax.GradientTransformation:
    """What follows the aggregate, for resolved settings."""
    rate = rate_schedule(settings, float(settings.learning_rate or 0), steps)
    if settings.optimizer == "sgd":
        return optax.sgd(rate, momentum=0.9)
    if plan and settings.optimizer == "corrected_adam":
        return corrected_adam(rate, plan.noise_stddev)
    # A discriminator's target moves, so it does better to forget old gradients and old noise.
    return optax.adamw(rate, b1=0.5, weight_decay=0.3) if settings.spec.generates else optax.adam(rate)
