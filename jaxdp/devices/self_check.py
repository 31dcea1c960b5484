"""Tries a kernel on the device before anything relies on it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np


def on_one_gpu(*arrays: jax.Array) -> bool:
    """A check runs on one device, so it says nothing of how a kernel is split over a mesh."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays)]
    return jax.default_backend() == "gpu" and all(mesh.size <= 1 for mesh in meshes)


def agrees(kernel: Callable[[], Any], reference: Callable[[], Any], tolerance: float) -> bool:
    """Whether `kernel` runs here, and each of its results is within `tolerance` of the reference's, in norm."""

    def compare() -> bool:
        found, expected = ([np.asarray(x, float) for x in jax.tree.leaves(run())] for run in (kernel, reference))
        pairs = zip(found, expected, strict=True)
        return all(np.linalg.norm(one - other) <= tolerance * np.linalg.norm(other) for one, other in pairs)

    try:
        # A new thread is outside the caller's jit, vmap and mesh.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(compare).result()
    except Exception:  # each library and compiler has its own way to refuse a card or a shape
        return False
