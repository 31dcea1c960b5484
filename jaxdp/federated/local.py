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
from jaxdp.gradients.per_example import count_unmasked
from jaxdp.gradients.rounding import working_dtype
from jaxdp.gradients.separation import call_separated
from jaxdp.training.step import loops_slowly, mean_loss
from jaxdp.transforms.aggregate import clip_and_sum, dp_aggregate, mean_over_examples
from jaxdp.transforms.clipping import clipped_sum
from jaxdp.transforms.keys import Key

_MOST_VECTORISED_WEIGHTS, _MOST_UNROLLED_STEPS = 2**14, 16


class Pace(enum.Enum):
    """How a chunk's clients are run, when each needs an update of its own. It changes no result."""

    VECTORISED = enum.auto()
    LOOPED = enum.auto()  # so that one client's weights stay in a CPU's cache
    ALONE = enum.auto()  # a call for each client, with no loop in it


def choose_pace(loss: Loss, params: Any, example: Any) -> Pace:
    if loops_slowly(loss, params, example):
        return Pace.ALONE
    is_large = jax.default_backend() == "cpu" and optax.tree.size(params) > _MOST_VECTORISED_WEIGHTS
    return Pace.LOOPED if is_large else Pace.VECTORISED


def noisy_gradient(clipping: str, settings: Federation, noise: float, key: Key | None) -> optax.GradientTransformation:
    """From per-example gradients to a private mean. Either way, replacing an example moves what is noised by 2C."""
    private = dp_aggregate(float(settings.max_norm or 0), noise, 1, key, secure=settings.secure)
    if clipping == "batch":
        as_one_row = optax.stateless(lambda mean, _: jax.tree.map(lambda leaf: leaf[None], mean))
        return optax.chain(mean_over_examples(), as_one_row, private)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        total, state = private.update(grads, state)
        size = jnp.maximum(count_unmasked(grads), 1)  # public here
        return optax.tree.scale(1 / size, total), state

    return optax.GradientTransformation(private.init, update)


def make_messages(loss: Loss, settings: Federation, noise: float, pace: Pace) -> Callable[..., Any]:
    """`messages(params, batches, masks, keys)`: each client's update, clipped and noised as its protection asks.

    Batches have the axes (client, local step, row), and keys (client, local step, word).
    A client with no rows is padding, and sends zeros.
    """
    message = _make_message(loss, settings, noise, pace)

    def messages(params: Any, *clients: Any) -> Any:
        if pace != Pace.LOOPED:
            return jax.vmap(message, (None, 0, 0, 0))(params, *clients)
        return jax.lax.map(lambda client: message(params, *client), clients)

    return messages


def _make_message(loss: Loss, settings: Federation, noise: float, pace: Pace) -> Callable[..., Any]:
    max_norm, update_of = float(settings.max_norm or 0), _local_training(loss, settings, noise, pace)

    def message(params: Any, batches: Any, masks: jax.Array, keys: jax.Array) -> Any:
        update = update_of(params, batches, masks, keys)
        if settings.protection not in ("none", "local_example"):
            local = settings.protection == "local_user"
            finish = (
                dp_aggregate(max_norm, noise, 1, keys[0], secure=settings.secure) if local else clip_and_sum(max_norm)
            )
            update, _ = finish.update(jax.tree.map(lambda leaf: leaf[None], update), finish.init(params))
        return jax.tree.map(lambda leaf: jnp.where(masks.any(), leaf, 0), update)

    return message


def make_sum(loss: Loss, settings: Federation, noise: float, pace: Pace) -> Callable[..., Any]:
    """The sum of those messages. For FedSGD a client counts as one example, so its update is never formed."""
    max_norm, of_client = float(settings.max_norm or 0), mean_loss(loss)
    message, messages = (make(loss, settings, noise, pace) for make in (_make_message, make_messages))

    def formed(params: Any, *clients: Any) -> Any:
        if pace != Pace.LOOPED:
            return jax.tree.map(lambda leaf: leaf.sum(axis=0), messages(params, *clients))

        def add(total: Any, client: Any) -> tuple[Any, None]:
            return optax.tree.add(total, message(params, *client)), None

        return jax.lax.scan(add, zeros(params), clients)[0]

    def factored(params: Any, batches: Any, masks: jax.Array, keys: jax.Array) -> Any:
        batch, mask = jax.tree.map(lambda leaf: leaf[:, 0], (batches, masks))
        if settings.protection == "central":
            return clipped_sum(per_example_grad(of_client)(params, (batch, mask), mask=mask.any(axis=1)), max_norm)
        rows, weights = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), (batch, _shares(mask)))
        return jax.grad(lambda params: (jax.vmap(loss, (None, 0))(params, rows) * weights).sum())(params)

    return factored if is_factored(settings) else formed


def zeros(params: Any) -> Any:
    """An empty sum of messages."""
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, working_dtype(leaf.dtype)), params)


def is_factored(settings: Federation) -> bool:
    return settings.local_steps == 1 and settings.protection in ("none", "central")


def _shares(mask: jax.Array) -> jax.Array:
    return mask / jnp.maximum(mask.sum(axis=1, keepdims=True), 1)


def _local_training(loss: Loss, settings: Federation, noise: float, pace: Pace) -> Callable[..., Any]:
    """One client's SGD. Its update is the mean of its steps' gradients, so its scale suits any number of them."""

    def update_of(params: Any, batches: Any, masks: jax.Array, keys: jax.Array) -> Any:
        def gradient_at(local: Any, batch: Any, mask: jax.Array, key: jax.Array) -> Any:
            if settings.protection != "local_example":
                return call_separated(jax.grad(mean_loss(loss)), local, (batch, mask))
            private = noisy_gradient("example", settings, noise, key)
            return private.update(per_example_grad(loss)(local, batch, mask=mask), private.init(params))[0]

        def step(total: Any, given: Any) -> tuple[Any, None]:
            local = optax.tree.add_scale(params, -settings.client_learning_rate, total)
            return optax.tree.add(total, gradient_at(local, *given)), None

        steps = batches, masks, keys
        # All clients take the first step from the same weights, which is cheaper.
        total = gradient_at(params, *jax.tree.map(lambda leaf: leaf[0], steps))
        if settings.local_steps > 1:
            unroll = pace == Pace.ALONE and settings.local_steps <= _MOST_UNROLLED_STEPS
            total, _ = jax.lax.scan(step, total, jax.tree.map(lambda leaf: leaf[1:], steps), unroll=unroll)
        return optax.tree.scale(1 / settings.local_steps, total)

    return update_of
