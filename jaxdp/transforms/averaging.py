"""A running average of the weights, which cancels some of their noise and costs no privacy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdp.errors import InputError, require_share
from jaxdp.gradients.analysis import trainable
from jaxdp.gradients.rounding import working_dtype
from jaxdp.transforms.checks import check_settings


class AverageState(NamedTuple):
    mean: Any
    mass: jax.Array  # of the steps so far, so that the first weights leave no trace


def average_weights(decay: float) -> optax.GradientTransformation:
    """Keeps an exponential average of the weights after each step, and passes the updates on. It goes last.

    Example:
        >>> optimizer, params = optax.chain(optax.sgd(1.0), average_weights(0.5)), jnp.zeros(())
        >>> state = optimizer.init(params)
        >>> for _ in range(2):
        ...     updates, state = optimizer.update(jnp.array(-3.0), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> float(params), float(averaged_weights(params, state))
        (6.0, 5.0)
    """
    check_settings(require_share, decay=decay)

    def init(params: optax.Params) -> AverageState:
        return AverageState(jax.tree.map(lambda x: x.astype(working_dtype(x.dtype)), trainable(params)), jnp.float32(0))

    def update(updates: Any, state: AverageState, params: optax.Params | None = None) -> tuple[Any, AverageState]:
        if params is None:
            raise InputError("average_weights needs the parameters. Pass them to update, after the state.")
        mass = decay * state.mass + 1

        def move(mean: Any, param: Any, update: Any) -> Any:
            return None if mean is None else mean + (optax.apply_updates(param, update) - mean) / mass

        return updates, AverageState(jax.tree.map(move, state.mean, params, updates, is_leaf=_is_none), mass)

    return optax.GradientTransformation(init, update)


def averaged_weights(params: Any, state: Any) -> Any:
    """`params` with the averages of `average_weights` in place. `state` is, or holds, the optimizer's state."""
    found = list(filter(_is_state, jax.tree.leaves(state, is_leaf=_is_state)))
    if len(found) != 1:
        raise InputError(f"This state holds {len(found)} averages. End the chain with one jaxdp.average_weights.")
    return jax.tree.map(
        lambda mean, x: x if mean is None else mean.astype(x.dtype), found[0].mean, params, is_leaf=_is_none
    )


def _is_none(node: Any) -> bool:
    return node is None


def _is_state(node: Any) -> bool:
    return isinstance(node, AverageState)
