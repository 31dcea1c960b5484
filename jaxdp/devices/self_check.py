"""Tries a kernel on the device before anything relies on it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxdp.devices.mesh import row_axes


def on_gpus_by_rows(*arrays: jax.Array) -> bool:
    """Whether each GPU has whole examples, so that it runs the kernel that a check tried on one of them."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:  # `jit`'s arguments may be split in any way
        return jax.default_backend() == "gpu" and all(jax.typeof(x).sharding.mesh.size <= 1 for x in arrays)
    return jax.default_backend() == "gpu" and row_axes() == mesh.axis_names


def agrees(kernel: Callable[[], Any], reference: Callable[[], Any], tolerance: float) -> bool:
    """Whether `kernel` runs here, and each of its results is within `tolerance` of the reference's, in norm."""

    def compare() -> bool:
        found, expected = ([np.asarray(x, float) for x in jax.tree.leaves(run())] for run in (kernel, reference))
        pairs = zip(found, expected, strict=True)
        return all(np.linalg.norm(one - other) <= tolerance * np.linalg.norm(other) for one, other in pairs)

    def on_all_hosts() -> bool:
        try:
            passed = compare()
        except Exception:  # each library and compiler has its own way to refuse a card or a shape
            passed = False
        return bool(multihost_utils.process_allgather(np.array(passed)).all())  # they must compile one program

    # A new thread is outside the caller's jit, vmap and mesh.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_all_hosts).result()
