"""A plan's aggregate, and the running clipped sum that it also accepts."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdp.errors import InputError
from jaxdp.gradients.factors import static
from jaxdp.gradients.per_example import PerExampleGrads, seal
from jaxdp.transforms.aggregate import clipped_sum
from jaxdp.transforms.checks import check_placement
from jaxdp.transforms.gaussian import subkey


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ClippedSum:
    """The clipped sum of the microbatches of one draw so far. Not yet private."""

    _seal: jax.Array
    total: Any
    merges: jax.Array  # how many microbatches it holds beyond the first
    max_norm: float = static()

    def __contains__(self, _: object) -> bool:
        return False  # asked by flax's TrainState, as of PerExampleGrads


class AggregateState(NamedTuple):
    noise: Any  # a NoiseState, which is secret
    merges: jax.Array  # summed over all updates, for the plan to compare with the pieces it made
    settings: jax.Array  # a checksum of the plan that made this state


def accumulate(total: ClippedSum | None, grads: PerExampleGrads, max_norm: float) -> ClippedSum:
    if not isinstance(grads, PerExampleGrads):
        raise InputError(
            "A plan takes PerExampleGrads, not a plain pytree, which may already mix examples. "
            "Use jaxdp.per_example_grad, and put plan.aggregate() first in the chain."
        )
    if not grads.has_mask:
        raise InputError("These gradients were built without a mask, so padding counts as data. Pass mask=mask.")
    part = clipped_sum(grads, max_norm)
    if total is None:
        return ClippedSum(seal(), part, jnp.int32(0), max_norm)
    return ClippedSum(seal(), jax.tree.map(jnp.add, _open(total, max_norm), part), total.merges + 1, max_norm)


def aggregate(
    max_norm: float, settings: int, noisy_mean: optax.GradientTransformation, serials: Iterator[int]
) -> optax.GradientTransformation:
    def init(params: optax.Params) -> AggregateState:
        check_placement(params)
        noise: Any = noisy_mean.init(params)
        # Two states of one seeded plan must not share their noise.
        key = subkey(noise.key, next(serials), purpose=1)
        return AggregateState(noise._replace(key=key), jnp.int32(0), jnp.int32(settings))

    def update(grads: Any, state: AggregateState, params: optax.Params | None = None) -> tuple[Any, AggregateState]:
        total = grads if isinstance(grads, ClippedSum) else accumulate(None, grads, max_norm)
        mean, noise = noisy_mean.update(_open(total, max_norm), state.noise)
        # A state that another plan's aggregate has touched belongs to neither.
        owner = jnp.where(state.settings == settings, state.settings, -1)
        return mean, AggregateState(noise, state.merges + total.merges, owner)

    return optax.GradientTransformation(init, update)


def _open(total: ClippedSum, max_norm: float) -> Any:
    if not isinstance(total, ClippedSum) or total.max_norm != max_norm:
        raise InputError("This running sum was not clipped by this plan. Start each step's sum from None.")
    return total.total
