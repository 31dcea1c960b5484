"""What the processes of one job must agree on.

All of them make each call here, in the same order.
"""

import hashlib
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxdp.errors import InputError


def agreed(words: np.ndarray) -> np.ndarray:
    """The first process's array."""
    return (
        np.asarray(multihost_utils.broadcast_one_to_all(words))
        if jax.process_count() > 1
        else words
    )


def require_same(content: str, message: str) -> None:
    if jax.process_count() > 1:
        digests = multihost_utils.process_allgather(
            np.frombuffer(hashlib.sha256(content.encode()).digest(), np.uint32)
        )
        if (digests != digests[0]).any():
            raise InputError(message)


def on_every_host(tree: Any) -> Any:
    """Arrays that each process can read whole."""
    return multihost_utils.process_allgather(tree, tiled=True) if jax.process_count() > 1 else tree
