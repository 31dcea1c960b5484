"""The training step."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from jaxdp.devices.mesh import shard_parameters
from jaxdp.gradients.analysis import Loss
from jaxdp.gradients.differentiate import per_example_value_and_grad
from jaxdp.gradients.per_example import PerExampleGrads

State: TypeAlias = tuple[Any, optax.OptState]  # the parameters and the optimizer's state


class StepInfo(NamedTuple):
    """Totals over a batch. They have no noise, so they are not private."""

    loss: jax.Array
    examples: jax.Array
    nonfinite: jax.Array


Step: TypeAlias = Callable[..., tuple[State, StepInfo]]


def mean_loss(loss: Loss) -> Loss:
    """The loss of a user, whose "example" is `(rows, mask)`: the mean over the rows that the mask keeps."""

    def of_user(params: Any, example: tuple[Any, jax.Array], *shared: Any) -> jax.Array:
        rows, mask = example
        losses = jax.vmap(lambda row: loss(params, row, *shared))(rows)
        return losses.sum(where=mask) / jnp.maximum(mask.sum(dtype=losses.dtype), 1)

    return of_user


def loops_slowly(loss: Loss, *arguments: Any) -> bool:
    """XLA on a CPU has no fast kernel for a convolution's gradient inside a loop."""
    return jax.default_backend() == "cpu" and _convolves(jax.make_jaxpr(loss)(*arguments).jaxpr)


def _convolves(jaxpr: core.Jaxpr) -> bool:
    return any(
        equation.primitive is jax.lax.conv_general_dilated_p
        or any(map(_convolves, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def make_step(
    loss: Loss,
    optimizer: optax.GradientTransformation,
    *,
    ids_of: Callable[[Any], Any] | None = None,
    donate: bool = False,
    two_passes: bool = False,
) -> Step:
    """Builds a training step, which is pure and jitted.

    Args:
        loss, two_passes: as for `per_example_grad`.
        optimizer: a chain that starts with an aggregate. That alone decides whether the step is
            private.
        ids_of: from a batch to its rows' ids, for `track_gnq`.
        donate: let the new state take the old one's memory. The old one can then no longer be read.

    Returns:
        `step((params, opt_state), batch, mask, *shared)`, which returns the new state and a
        `StepInfo`.

    Example:
        >>> optimizer = optax.chain(jaxdp.mean_over_examples(), optax.sgd(0.5))
        >>> step = jaxdp.make_step(lambda w, x: jnp.square(w - x) / 2, optimizer)
        >>> state = jnp.zeros(()), optimizer.init(0.0)
        >>> (params, _), info = step(state, jnp.array([4.0, 9.0]), jnp.array([True, False]))
        >>> float(params), int(info.examples)
        (2.0, 1)
    """
    gradients = per_example_value_and_grad(loss, two_passes=two_passes)

    @functools.partial(jax.jit, donate_argnums=(0,) * donate)
    def step(state: State, batch: Any, mask: jax.Array, *shared: Any) -> tuple[State, StepInfo]:
        grads, info = _differentiate(gradients, state[0], batch, mask, shared, ids_of(batch) if ids_of else None)
        return _update(optimizer, state, grads), info

    return step


def make_microbatch_step(
    loss: Loss,
    optimizer: optax.GradientTransformation,
    accumulate: Callable[..., Any],
    shared: Iterable[Any] = (),
    two_passes: bool = False,
) -> "MicrobatchStep":
    """For `Plan.microbatches` and `Plan.accumulate`."""
    gradients = per_example_value_and_grad(loss, two_passes=two_passes)

    def add(state: State, total: Any, batch: Any, mask: jax.Array, *shared: Any) -> tuple[Any, StepInfo]:
        grads, info = _differentiate(gradients, state[0], batch, mask, shared)
        return accumulate(total, grads, state), info

    return MicrobatchStep(add, lambda state, total, _: _update(optimizer, state, total), shared)


def make_ordinary_step(
    loss: Loss, optimizer: optax.GradientTransformation, shared: Iterable[Any] = ()
) -> "MicrobatchStep":
    """For an optimizer that takes the mean gradient. No example is seen on its own."""

    def add(state: State, total: Any, batch: Any, mask: jax.Array, *shared: Any) -> tuple[Any, StepInfo]:
        def summed(params: Any) -> jax.Array:
            return jax.vmap(lambda example: loss(params, example, *shared))(batch).sum(where=mask)

        value, gradient = jax.value_and_grad(summed)(state[0])
        return gradient if total is None else optax.tree.add(total, gradient), StepInfo(value, mask.sum(), jnp.int32(0))

    def finish(state: State, total: Any, info: StepInfo) -> State:
        return _update(optimizer, state, jax.tree.map(lambda leaf: leaf / info.examples.astype(leaf.dtype), total))

    return MicrobatchStep(add, finish, shared)


class MicrobatchStep:
    """`step(state, *pieces)`, which uses up `state`. The loop runs on the host, since the number of pieces varies."""

    def __init__(
        self, add: Callable[..., tuple[Any, StepInfo]], finish: Callable[..., State], shared: Iterable[Any]
    ) -> None:
        def add_piece(state: State, total: Any, seen: StepInfo | None, *piece: Any) -> tuple[Any, StepInfo]:
            total, info = add(state, total, *piece)
            return shard_parameters(total), info if seen is None else jax.tree.map(jnp.add, seen, info)

        self._add, self._shared = jax.jit(add_piece, donate_argnums=1), tuple(shared)
        self._finish = jax.jit(lambda *given: shard_parameters(finish(*given)), donate_argnums=0)

    def __call__(self, state: State, *pieces: tuple[Any, jax.Array]) -> tuple[State, StepInfo]:
        total, info = self._add(state, None, None, *pieces[0], *self._shared)
        for piece in pieces[1:]:
            total, info = self._add(state, total, info, *piece, *self._shared)
        return self._finish(state, total, info), info

    def peak_bytes(self, state: State, piece: tuple[Any, jax.Array]) -> int:
        """On each device, as the compiler lays the step out. Nothing is run, and shapes will do."""
        first = self._add.lower(state, None, None, *piece, *self._shared).compile()
        shaped = functools.partial(jax.tree.map, lambda x, at: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=at))
        sums = shaped(first.out_info, first.output_shardings)
        # The optimizer's state waits through the pieces, though they do not read it.
        waiting = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(state[1]))
        later = self._add.lower(state, *sums, *piece, *self._shared).compile()
        return max(
            waiting + max(map(peak_bytes, (first, later))), peak_bytes(self._finish.lower(state, *sums).compile())
        )


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return int(held + memory.temp_size_in_bytes)


def _differentiate(
    gradients: Callable[..., Any], params: Any, batch: Any, mask: jax.Array, shared: Iterable[Any], ids: Any = None
) -> tuple[PerExampleGrads, StepInfo]:
    losses, grads = gradients(params, batch, *shared, mask=mask, ids=ids)
    total = jnp.where(grads.nonfinite(), 0, losses).sum()
    return grads, StepInfo(total, jnp.sum(mask), grads.nonfinite().sum())


def _update(optimizer: optax.GradientTransformation, state: State, grads: Any) -> State:
    params, opt_state = state
    updates, opt_state = optimizer.update(grads, opt_state, params)

    def apply(update: Any, param: Any) -> Any:
        return param if update is None else optax.apply_updates(param, update)

    return jax.tree.map(apply, updates, params, is_leaf=lambda update: update is None), opt_state
