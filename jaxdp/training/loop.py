"""The training loop."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax

from jaxdp.training.step import State, Step, StepInfo

Callback: TypeAlias = Callable[[int, State, StepInfo], None]


def fit(step: Step, state: State, batches: Iterable[Iterable[Any]], callbacks: Sequence[Callback] = ()) -> State:
    """Runs `step(state, *item)` for each item of `batches`, and returns the last state.

    After each step, every callback gets `(steps_done, state, info)`. The next batch is read while
    the device works, unless a callback waits for the step's results.
    """
    previous = None
    for done, item in enumerate(batches, start=1):
        state, info = step(state, *item)
        jax.block_until_ready(previous)  # stay one step ahead, not a whole queue of batches
        previous = info
        for callback in callbacks:
            callback(done, state, info)
    return state
