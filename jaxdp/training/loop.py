"""The training loop."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax

from jaxdp.training.step import State, Step, StepInfo

Callback: TypeAlias = Callable[[int, State, StepInfo], None]


def fit(
    step: Step, state: State, batches: Iterable[Iterable[Any]], callbacks: Sequence[Callback] = ()
) -> State:
    """Runs a training loop. The next batch is read while the device works.

    Args:
        step: as `make_step` returns it.
        state: the first `(params, opt_state)`.
        batches: each item is the step's arguments after the state, such as `(batch, mask)`.
        callbacks: each gets `(steps_done, state, info)` after every step. One that reads an array
            makes the loop wait for the device.

    Returns:
        The last state.

    Example:
        >>> optimizer = optax.chain(jaxdp.mean_over_examples(), optax.sgd(0.5))
        >>> step = jaxdp.make_step(lambda w, x: jnp.square(w - x) / 2, optimizer)
        >>> batches = [(jnp.array([4.0]), jnp.array([True]))] * 2
        >>> params, _ = jaxdp.fit(step, (jnp.zeros(()), optimizer.init(0.0)), batches)
        >>> float(params)
        3.0
    """
    previous = None
    for done, item in enumerate(batches, start=1):
        state, info = step(state, *item)
        jax.block_until_ready(previous)  # stay one step ahead, not a whole queue of batches
        previous = info
        for callback in callbacks:
            callback(done, state, info)
    return state
