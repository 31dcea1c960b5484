"""Brings receipts from the device to the journals of this process's plans, with no wait for a step
to end.

A jitted step is pure, so a state that is dropped leaves no trace in the one that is kept. But each
state that a step returns is put together on the host, which posts its receipt here. A callback in
the step would do as well, and would cost it fast dispatch, the compilation cache and a GPU's queue.
"""

import collections
import threading
import weakref
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.plan import receipts
from jaxdp.plan.journal import Journal

Address: TypeAlias = tuple[int, int]  # a receipt's key and serial

_READ_AT_ONCE, _OUTLIVING = 8, 4
_journals: weakref.WeakValueDictionary[Address, Journal] = weakref.WeakValueDictionary()
# For a snapshot that is restored after its plan is gone.
_recent = collections.deque[Journal](maxlen=_OUTLIVING)
_serials = collections.Counter[int]()
_waiting = collections.deque[Any]()
_copy, lock = jax.jit(jnp.copy), threading.RLock()


def new_serial(key: int) -> int:
    """Plans of one seed share a key.

    Every host of a job counts them alike. 0 is for plans of format 1.
    """
    _serials[key] += 1
    return _serials[key]


def register(address: Address, journal: Journal) -> None:
    _journals[address], _serials[address[0]] = journal, max(_serials[address[0]], address[1])


def keep(journal: Journal) -> None:
    if journal not in _recent:
        _recent.append(journal)


def find(address: Address) -> Journal | None:
    deliver(wait=True)
    return _journals.get(address)


def post(words: Any) -> None:
    """Takes whatever a pytree's leaf may be, and keeps only real receipts."""
    if not isinstance(words, jax.Array) or isinstance(words, jax.core.Tracer):
        return
    if words.shape[-1:] != (receipts.WORDS,) or words.dtype != np.uint32 or words.is_deleted():
        return
    with jax.core.eval_context():  # a copy, since the next step may take over the state's memory
        is_plain = len(words.sharding.device_set) == 1 and jax.sharding.get_abstract_mesh().empty
        # A compiled copy is the faster, but it must suit the mesh, and every host must make it.
        _waiting.append(
            _copy(words) if is_plain else jax.device_put(words.addressable_data(0), may_alias=False)
        )
    if len(_waiting) >= _READ_AT_ONCE:
        deliver(wait=False)


def deliver(wait: bool) -> None:
    """Enters the receipts in the order of their steps: all, or those that are ready."""
    with lock:
        while _waiting and (wait or _waiting[0].is_ready()):
            try:
                found = read(_waiting.popleft())
            except jax.errors.JaxRuntimeError:  # the step failed, and released nothing
                continue
            for receipt in filter(None, found):
                if journal := _journals.get((receipt.key, receipt.serial)):
                    journal.enter(receipt)


def rows(words: Any) -> list[list[int]]:
    """More than one for states that are stacked, as under `vmap`."""
    with jax.transfer_guard_device_to_host("allow"):
        local = words if getattr(words, "is_fully_addressable", True) else words.addressable_data(0)
        return list(np.asarray(local).reshape(-1, receipts.WORDS).tolist())


def read(words: Any) -> list[receipts.Receipt | None]:
    return list(map(receipts.read, rows(words)))
