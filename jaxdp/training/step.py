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

State: TypeAlias = tuple[Any, ...]  # the parameters, the optimizer's state, and any tracker's


class StepInfo(NamedTuple):
    """Totals over a batch. They have no noise, so they are not private."""

    loss: jax.Array
    examples: jax.Array
    nonfinite: jax.Array


Step: TypeAlias = Callable[..., tuple[State, StepInfo]]


def mean_loss(loss: Loss) -> Loss:
    """The loss of a user, whose "example" is `(rows, mask)`: the mean over the rows that the mask
    keeps.
    """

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

    @functools.partial(jax.jit, donate_argnums=0 if donate else None)
    def step(state: State, batch: Any, mask: jax.Array, *shared: Any) -> tuple[State, StepInfo]:
        grads, info = _differentiate(
            gradients, state[0], batch, mask, shared, ids_of(batch) if ids_of else None
        )
        return _update(optimizer, state, grads), info

    return step


class MicrobatchStep:
    """A step that takes its batch as several microbatches: `step(state, *microbatches)`.

    It uses up `state`. The loop runs on the host, since the number of microbatches varies.

    Args:
        loss, two_passes: as for `per_example_grad`.
        optimizer: gets what `accumulate` returns, or without that, the mean gradient.
        accumulate: a plan's `accumulate`, for a private step.
        shared: the loss's further arguments.
        tracker: a transform such as `track_gnq`, which sees each microbatch's gradients. The state
            is then `(params, opt_state, tracker_state)`, and each batch is `(examples, ids)`.

    Example:
        >>> step = MicrobatchStep(lambda w, x: jnp.square(w - x) / 2, optax.sgd(1.0))
        >>> microbatches = [(jnp.array([x]), jnp.array([True])) for x in (2.0, 4.0)]
        >>> (params, _), _ = step((jnp.zeros(()), optax.sgd(1.0).init(0.0)), *microbatches)
        >>> float(params)
        3.0
    """

    def __init__(
        self,
        loss: Loss,
        optimizer: optax.GradientTransformation,
        accumulate: Callable[..., Any] | None = None,
        shared: Iterable[Any] = (),
        *,
        two_passes: bool = False,
        tracker: optax.GradientTransformation | None = None,
    ) -> None:
        gradients = per_example_value_and_grad(loss, two_passes=two_passes)

        def add_microbatch(
            state: State, totals: _Totals, batch: Any, mask: jax.Array, *shared: Any
        ) -> _Totals:
            tracked, ids = totals.tracked, None
            if tracker:
                batch, ids = batch
            if accumulate or tracker:
                grads, info = _differentiate(gradients, state[0], batch, mask, shared, ids)
            if tracker:
                grads, tracker_state = tracker.update(grads, *tracked)
                tracked = (tracker_state,)
            if accumulate:
                total = accumulate(totals.gradient, grads, state)
            elif tracker:  # the mean reuses what the tracker has computed
                total = _plus(
                    totals.gradient,
                    jax.tree.map(lambda x: x * mask.sum(dtype=x.dtype), grads.mean()),
                )
            else:
                gradient, info = _ordinary_gradient(loss, state[0], batch, mask, shared)
                total = _plus(totals.gradient, gradient)
            return _Totals(shard_parameters(total), _plus(totals.info, info), tracked)

        def finish(state: State, total: Any, info: StepInfo) -> State:
            if not accumulate:
                total = jax.tree.map(lambda leaf: leaf / info.examples.astype(leaf.dtype), total)
            return shard_parameters(_update(optimizer, state, total))

        self._add = jax.jit(add_microbatch, donate_argnums=1)
        self._finish = jax.jit(finish, donate_argnums=0)
        self._shared = tuple(shared)

    def __call__(
        self, state: State, *microbatches: tuple[Any, jax.Array]
    ) -> tuple[State, StepInfo]:
        state, totals = state[:2], _Totals(None, None, state[2:])
        for microbatch in microbatches:
            totals = self._add(state, totals, *microbatch, *self._shared)
        return (*self._finish(state, totals.gradient, totals.info), *totals.tracked), totals.info

    def peak_bytes(self, state: State, microbatch: tuple[Any, jax.Array]) -> int:
        """Returns the memory on each device, as the compiler lays the step out.

        Nothing is run, and shapes will do.
        """
        state, empty = state[:2], _Totals(None, None, state[2:])
        first = self._add.lower(state, empty, *microbatch, *self._shared).compile()
        shaped = functools.partial(
            jax.tree.map, lambda x, at: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=at)
        )
        totals = shaped(first.out_info, first.output_shardings)
        later = self._add.lower(state, totals, *microbatch, *self._shared).compile()
        last = self._finish.lower(state, totals.gradient, totals.info).compile()
        # The optimizer's state waits through the microbatches, though they do not read it.
        waiting = sum(
            math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
            for x in jax.tree.leaves(state[1])
        )
        return max(waiting + peak_bytes(first), waiting + peak_bytes(later), peak_bytes(last))


class _Totals(NamedTuple):
    """Over a step's microbatches so far. The first two start as None."""

    gradient: Any
    info: Any
    tracked: tuple[Any, ...]


def _plus(total: Any, part: Any) -> Any:
    return part if total is None else optax.tree.add(total, part)


def _ordinary_gradient(
    loss: Loss, params: Any, batch: Any, mask: jax.Array, shared: Iterable[Any]
) -> tuple[Any, StepInfo]:
    """Of the batch's total loss. No example is seen on its own."""

    def summed(params: Any) -> jax.Array:
        return jax.vmap(lambda example: loss(params, example, *shared))(batch).sum(where=mask)

    value, gradient = jax.value_and_grad(summed)(params)
    return gradient, StepInfo(value, mask.sum(), jnp.int32(0))


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """The memory that a compiled function takes on each device.

    Args:
        compiled: as `jax.jit(function).lower(...).compile()` returns it.

    Returns:
        The bytes of its arguments, its results and its temporary buffers.

    Example:
        >>> peak_bytes(jax.jit(jnp.negative).lower(jnp.zeros(256)).compile())
        2048
    """
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return int(held + memory.temp_size_in_bytes)


def _differentiate(
    gradients: Callable[..., Any],
    params: Any,
    batch: Any,
    mask: jax.Array,
    shared: Iterable[Any],
    ids: Any = None,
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
