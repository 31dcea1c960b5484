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
    """Keeps an exponential average of the weights after each step, and passes the updates on.

    It goes last.

    Args:
        decay: the share of the average that each step keeps, between 0 and 1.

    Returns:
        An optax transform. Read the average with `averaged_weights`.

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
        return AverageState(
            jax.tree.map(lambda x: x.astype(working_dtype(x.dtype)), trainable(params)),
            jnp.float32(0),
        )

    def update(
        updates: Any, state: AverageState, params: optax.Params | None = None
    ) -> tuple[Any, AverageState]:
        if params is None:
            raise InputError(
                "average_weights needs the parameters. Pass them to update, after the state."
            )
        mass = decay * state.mass + 1

        def move(mean: Any, param: Any, update: Any) -> Any:
            return (
                None if mean is None else mean + (optax.apply_updates(param, update) - mean) / mass
            )

        return updates, AverageState(
            jax.tree.map(move, state.mean, params, updates, is_leaf=_is_none), mass
        )

    return optax.GradientTransformation(init, update)


def averaged_weights(params: Any, state: Any) -> Any:
    """Reads the average that `average_weights` has kept.

    Args:
        params: the current parameters. Leaves that are not trained are taken from here.
        state: the optimizer's state, or a pytree that holds it.

    Returns:
        `params`, with the averages in place of the trained leaves.

    Example:
        >>> average, params = jaxdp.average_weights(0.5), jnp.zeros(())
        >>> _, state = average.update(jnp.array(4.0), average.init(params), params)
        >>> float(jaxdp.averaged_weights(params, state))
        4.0
    """
    found = list(filter(_is_state, jax.tree.leaves(state, is_leaf=_is_state)))
    if len(found) != 1:
        raise InputError(
            f"This state holds {len(found)} averages. End the chain with one jaxdp.average_weights."
        )
    return jax.tree.map(
        lambda mean, x: x if mean is None else mean.astype(x.dtype),
        found[0].mean,
        params,
        is_leaf=_is_none,
    )


def _is_none(node: Any) -> bool:
    return node is None


def _is_state(node: Any) -> bool:
    return isinstance(node, AverageState)
