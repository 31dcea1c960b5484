"""What clients compute, as pure functions of the global model and their batches."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdp.federated.settings import Federation
from jaxdp.gradients.analysis import Loss
from jaxdp.gradients.differentiate import per_example_grad
from jaxdp.gradients.rounding import working_dtype
from jaxdp.gradients.separation import call_separated
from jaxdp.training.step import loops_slowly, mean_loss

_MOST_VECTORISED_WEIGHTS, _MOST_UNROLLED_STEPS = 2**14, 16


class ClientLoop(enum.Enum):
    """How a chunk's clients are run, when each needs an update of its own. It changes no result."""

    VECTORISED = enum.auto()
    LOOPED = enum.auto()  # so that one client's weights stay in a CPU's cache
    ALONE = enum.auto()  # a call for each client, with no loop in it


def choose_loop(loss: Loss, params: Any, example: Any) -> ClientLoop:
    if loops_slowly(loss, params, example):
        return ClientLoop.ALONE
    is_large = jax.default_backend() == "cpu" and optax.tree.size(params) > _MOST_VECTORISED_WEIGHTS
    return ClientLoop.LOOPED if is_large else ClientLoop.VECTORISED


def make_messages(
    loss: Loss, settings: Federation, noise: float, loop: ClientLoop
) -> Callable[..., Any]:
    """`messages(params, batches, masks, keys)`: each client's update, clipped and noised as its
    protection asks.

    Batches have the axes (client, local step, row), and keys (client, local step, word).
    A client with no rows is padding, and sends zeros.
    """
    message = _make_message(loss, settings, noise, loop)

    def messages(params: Any, *clients: Any) -> Any:
        if loop != ClientLoop.LOOPED:
            return jax.vmap(message, (None, 0, 0, 0))(params, *clients)
        return jax.lax.map(lambda client: message(params, *client), clients)

    return messages


def _make_message(
    loss: Loss, settings: Federation, noise: float, loop: ClientLoop
) -> Callable[..., Any]:
    protection = settings.build_protection()
    update_of = _local_training(loss, settings, noise, loop)

    def message(params: Any, batches: Any, masks: jax.Array, keys: jax.Array) -> Any:
        update = protection.message(update_of(params, batches, masks, keys), noise, keys[0])
        return jax.tree.map(lambda leaf: jnp.where(masks.any(), leaf, 0), update)

    return message


def make_sum(
    loss: Loss, settings: Federation, noise: float, loop: ClientLoop
) -> Callable[..., Any]:
    """The sum of those messages.

    For FedSGD a client counts as one example, so its update is never formed.
    """
    message, messages = (
        make(loss, settings, noise, loop) for make in (_make_message, make_messages)
    )

    def formed(params: Any, *clients: Any) -> Any:
        if loop != ClientLoop.LOOPED:
            return jax.tree.map(lambda leaf: leaf.sum(axis=0), messages(params, *clients))

        def add(total: Any, client: Any) -> tuple[Any, None]:
            return optax.tree.add(total, message(params, *client)), None

        return jax.lax.scan(add, zeros(params), clients)[0]

    def factored(params: Any, batches: Any, masks: jax.Array, keys: jax.Array) -> Any:
        batch, mask = jax.tree.map(lambda leaf: leaf[:, 0], (batches, masks))
        return settings.build_protection().factored_sum(loss, params, batch, mask)

    return factored if is_factored(settings) else formed


def zeros(params: Any) -> Any:
    """An empty sum of messages."""
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, working_dtype(leaf.dtype)), params)


def is_factored(settings: Federation) -> bool:
    return settings.local_steps == 1 and settings.build_protection().sums_factored


def _local_training(
    loss: Loss, settings: Federation, noise: float, loop: ClientLoop
) -> Callable[..., Any]:
    """One client's SGD.

    Its update is the mean of its steps' gradients, so its scale suits any number of them.
    """
    protection = settings.build_protection()

    def update_of(params: Any, batches: Any, masks: jax.Array, keys: jax.Array) -> Any:
        def gradient_at(local: Any, batch: Any, mask: jax.Array, key: jax.Array) -> Any:
            if not protection.protects_examples:
                return call_separated(jax.grad(mean_loss(loss)), local, (batch, mask))
            private = protection.over_examples(noise, key)
            return private.update(
                per_example_grad(loss)(local, batch, mask=mask), private.init(params)
            )[0]

        def step(total: Any, given: Any) -> tuple[Any, None]:
            local = optax.tree.add_scale(params, -settings.client_learning_rate, total)
            return optax.tree.add(total, gradient_at(local, *given)), None

        steps = batches, masks, keys
        # All clients take the first step from the same weights, which is cheaper.
        total = gradient_at(params, *jax.tree.map(lambda leaf: leaf[0], steps))
        if settings.local_steps > 1:
            unroll = loop == ClientLoop.ALONE and settings.local_steps <= _MOST_UNROLLED_STEPS
            total, _ = jax.lax.scan(
                step, total, jax.tree.map(lambda leaf: leaf[1:], steps), unroll=unroll
            )
        return optax.tree.scale(1 / settings.local_steps, total)

    return update_of
