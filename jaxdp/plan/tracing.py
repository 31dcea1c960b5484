"""Watches a function that is being traced for states that it drops, since only those it returns
leave a receipt.
"""

import collections
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state

from jaxdp.errors import InputError


class _Update(NamedTuple):
    """The references are weak, so that no tracer outlives its trace."""

    trace: Any
    grads: weakref.ref[Any]
    before: weakref.ref[jax.Array]  # the receipt of the state that it took
    after: weakref.ref[jax.Array]
    on_rebuild: Callable[[], None]


_latest = collections.deque[_Update](maxlen=64)


def note_update(grads: Any, before: Any, after: jax.Array, on_rebuild: Callable[[], None]) -> None:
    """`on_rebuild` is called if this trace goes on to build another state, as `jnp.where` over two
    of them does.
    """
    if not isinstance(after, jax.core.Tracer) or not isinstance(before, jax.Array):
        return
    if any(
        update.before() is before and update.grads() is not grads for update in _of_this_trace()
    ):
        raise InputError(
            "One optimizer state is used for two updates, which would draw the same noise. "
            "Pass each update's new "
            "state to the next, and give each update a batch of its own."
        )
    trace = get_opaque_trace_state()
    _latest.append(
        _Update(trace, weakref.ref(grads), weakref.ref(before), weakref.ref(after), on_rebuild)
    )


def note_state(receipt: Any) -> None:
    if not isinstance(receipt, jax.core.Tracer):
        return
    updates = _of_this_trace()
    if not any(receipt is update.before() or receipt is update.after() for update in updates):
        for update in updates:
            update.on_rebuild()


def _of_this_trace() -> list[_Update]:
    trace = get_opaque_trace_state()
    return [update for update in list(_latest) if update.trace == trace]
