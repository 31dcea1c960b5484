"""Refuses the settings and the places in a chain that would void a transform's guarantee."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdp.errors import InputError, spelt

LEAST_SETTING, MOST_SETTING = 1e-15, 1e30
_WRAPPERS = {
    "MultiSteps.init": (
        "optax.MultiSteps around the aggregate would average examples before clipping them. Use "
        "chain(clip_and_sum, MultiSteps(chain(add_gaussian_noise, scale, optimizer), k, "
        "use_grad_mean=False)), or Plan.microbatches with Plan.accumulate."
    ),
    "apply_if_finite.<locals>.init": (
        "optax.apply_if_finite around the aggregate would let one example skip a step, which "
        "no noise hides. "
        "Use chain(aggregate, apply_if_finite(optimizer, n)). "
        "The aggregate drops examples that are not finite."
    ),
    "lookahead.<locals>.update_fn": (
        "optax.lookahead(reset_state=True) around the aggregate would rewind its state, and "
        "reuse its noise. "
        "Use chain(aggregate, lookahead(optimizer, ...))."
    ),
}


def check_settings(require: Callable[..., None], /, **settings: Any) -> None:
    """Applies `require` to each concrete setting. `inject_hyperparams` passes tracers too."""
    for name, value in settings.items():
        if callable(value) or jnp.ndim(value) != 0:
            raise InputError(
                f"{name} must be one number. To vary it, use optax.inject_hyperparams."
            )
        dtype = getattr(value, "dtype", jnp.float32)
        if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32:
            raise InputError(
                f"{name} is {dtype}, which rounds it away from the value that is accounted. "
                "Use float32; "
                "with optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32."
            )
        if not isinstance(value, jax.core.Tracer):
            require(**{name: float(value)})
            if value != 0 and not LEAST_SETTING <= float(value) <= MOST_SETTING:
                raise InputError(
                    f"{spelt(name)}={value} is too extreme for float32. "
                    "Use a value from 1e-15 to 1e30."
                )


def check_placement(params: optax.Params) -> None:
    """For an aggregate's `init`: it must see whole examples, one batch at a time."""
    if any(map(_is_masked, jax.tree.leaves(params, is_leaf=_is_masked))):
        raise InputError(
            "Inside optax.masked or multi_transform, the aggregate would clip only part "
            "of each gradient. "
            "Put it first in the chain, and the masked transforms after it."
        )
    # A wrapper hands its inner transform nothing that gives it away, so look at who is calling.
    frame = inspect.currentframe()
    while frame is not None:
        if (
            frame.f_globals.get("__name__", "").startswith("optax.")
            and frame.f_code.co_qualname in _WRAPPERS
        ):
            raise InputError(_WRAPPERS[frame.f_code.co_qualname])
        frame = frame.f_back


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
