"""A plan's aggregate, and the running clipped sum that it also accepts."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdp.devices.mesh import refuse_explicit_axes
from jaxdp.errors import InputError
from jaxdp.gradients.factors import static
from jaxdp.gradients.per_example import PerExampleGrads, seal
from jaxdp.gradients.provenance import glance, scramble
from jaxdp.plan import inbox, receipts, tracing
from jaxdp.transforms.clipping import Clipped, clip
from jaxdp.transforms.gaussian import subkey
from jaxdp.transforms.release import Release, ReleaseState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ClippedSum:
    """The clipped sum of the microbatches of one draw so far. Not yet private."""

    _seal: jax.Array
    clipped: Clipped
    merges: jax.Array  # how many microbatches it holds beyond the first
    max_norm: jax.Array  # the largest that any of them was clipped to
    used: receipts.Usage
    owner: int = static()

    def __contains__(self, _: object) -> bool:
        return False  # asked by flax's TrainState, as of PerExampleGrads


class Owner(NamedTuple):
    """A plan's checksums.

    Only the first is compiled into a step, which can then be cached without a secret.
    """

    settings: int
    key: int
    earlier: tuple[int, ...]  # what `settings` may be in a state of format 1

    def owns(self, state: "AggregateState") -> bool:
        settings, key = np.asarray(state.owner).reshape(-1, 2).T
        return bool(
            np.isin(settings, (self.settings, *self.earlier)).all() and (key == self.key).all()
        )


class _Fields(NamedTuple):
    release: ReleaseState  # secret
    # Summed over all updates, for the plan to compare with the microbatches it made.
    merges: jax.Array
    owner: jax.Array  # of the plan that made this state
    receipt: jax.Array | None = None  # of the last update. A state that format 1 pickled has none.


class AggregateState(_Fields):
    __slots__ = ()

    def __new__(cls, *fields: Any, **named: Any) -> "AggregateState":
        # JAX comes through here with each state that a jitted step returns.
        state = super().__new__(cls, *fields, **named)
        inbox.post(state.receipt)
        tracing.note_state(state.receipt)
        return state


class StateOfFormat1(NamedTuple):
    """What `init` gives after a snapshot of format 1, so that the state stored with it can be
    loaded into it.
    """

    release: ReleaseState
    merges: jax.Array
    owner: jax.Array

    @property
    def receipt(self) -> None:
        return None


def states_in(tree: Any) -> list[AggregateState]:
    return list(filter(_is_state, jax.tree.leaves(tree, is_leaf=_is_state)))


def with_levels(tree: Any, levels: dict[str, jax.Array]) -> Any:
    def change(state: AggregateState) -> AggregateState:
        return state._replace(
            release=state.release._replace(adapted=state.release.adapted | levels)
        )

    return jax.tree.map(
        lambda node: change(node) if _is_state(node) else node, tree, is_leaf=_is_state
    )


def accumulate(
    total: ClippedSum | None, grads: PerExampleGrads, max_norm: Any, release: Release, owner: int
) -> ClippedSum:
    if not isinstance(grads, PerExampleGrads):
        raise InputError(
            "A plan takes PerExampleGrads, not a plain pytree, which may already mix examples. "
            "Use jaxdp.per_example_grad, and put plan.aggregate() first in the chain."
        )
    if not grads.has_mask:
        raise InputError(
            "These gradients were built without a mask, so padding counts as data. Pass mask=mask."
        )
    part, max_norm = clip(grads, max_norm, release.clipping), jnp.asarray(max_norm, float)
    used = receipts.usage(grads, part.total)
    if total is None:
        return ClippedSum(seal(), part, jnp.int32(0), max_norm, used, owner)
    _check_owner(total, owner)
    part = jax.tree.map(jnp.add, total.clipped, part)
    return ClippedSum(
        seal(),
        part,
        total.merges + 1,
        jnp.maximum(total.max_norm, max_norm),
        total.used.plus(used),
        owner,
    )


def aggregate(
    release: Release,
    owner: Owner,
    new_state: Callable[[], tuple[int, jax.Array | None]],
    on_rebuild: Callable[[], None],
) -> optax.GradientTransformation:
    def init(params: optax.Params) -> Any:
        state, (number, receipt) = release.init(params), new_state()
        # Two states of one seeded plan must not share their noise.
        noise = state.noise._replace(key=subkey(state.noise.key, number, purpose=1))
        fields = state._replace(noise=noise), jnp.int32(0), jnp.array(owner[:2], jnp.int32)
        return StateOfFormat1(*fields) if receipt is None else AggregateState(*fields, receipt)

    def update(
        grads: Any, state: AggregateState, params: optax.Params | None = None
    ) -> tuple[Any, AggregateState]:
        refuse_explicit_axes()
        total = grads
        if not isinstance(grads, ClippedSum):
            total = accumulate(
                None, grads, release.levels(state.release).max_norm, release, owner.settings
            )
        _check_owner(total, owner.settings)
        mean, released = release.finish(total.clipped, total.max_norm, state.release)
        # A state that an aggregate with other settings has touched belongs to neither plan.
        is_own = (state.owner[0] == jnp.int32([owner.settings, *owner.earlier])).any()
        used = total.used._replace(digest=total.used.digest + scramble(glance(params)))
        receipt = receipts.following(state.receipt, used, released.noise, state.owner[1])
        tracing.note_update(grads, state.receipt, receipt, on_rebuild)
        return mean, AggregateState(
            released, state.merges + total.merges, jnp.where(is_own, state.owner, -1), receipt
        )

    return optax.GradientTransformation(init, update)


def _check_owner(total: ClippedSum, owner: int) -> None:
    if not isinstance(total, ClippedSum) or total.owner != owner:
        raise InputError(
            "This running sum was not clipped by this plan. Start each step's sum from None."
        )


def _is_state(node: Any) -> bool:
    return isinstance(node, AggregateState | StateOfFormat1)
