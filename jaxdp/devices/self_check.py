"""Tries a kernel on the device before anything relies on it."""

import contextlib
import contextvars
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxdp.devices.mesh import row_axes

_assumed: contextvars.ContextVar[Any] = contextvars.ContextVar(
    "assumed", default=types.MappingProxyType({})
)


def on_gpus_by_rows(*arrays: jax.Array) -> bool:
    """Whether each GPU has whole examples, so that it runs the kernel that a check tried on one of
    them.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:  # `jit`'s arguments may be split in any way
        return jax.default_backend() == "gpu" and all(
            jax.typeof(x).sharding.mesh.size <= 1 for x in arrays
        )
    return jax.default_backend() == "gpu" and row_axes() == mesh.axis_names


def agrees(kernel: Callable[[], Any], reference: Callable[[], Any], tolerance: float) -> bool:
    """Whether `kernel` runs here, and each of its results is within `tolerance` of the reference's,
    in norm.
    """

    def compare() -> bool:
        found, expected = (
            [np.asarray(x, float) for x in jax.tree.leaves(run())] for run in (kernel, reference)
        )
        pairs = zip(found, expected, strict=True)
        return all(
            np.linalg.norm(one - other) <= tolerance * np.linalg.norm(other) for one, other in pairs
        )

    def on_all_hosts() -> bool:
        try:
            passed = compare()
        except Exception:  # each library and compiler has its own way to refuse a card or a shape
            passed = False
        # They must compile one program.
        return bool(multihost_utils.process_allgather(np.array(passed)).all())

    # A new thread is outside the caller's jit, vmap and mesh.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_all_hosts).result()


@contextlib.contextmanager
def assume_self_checks(**verdicts: bool) -> Iterator[None]:
    """Skips the self-checks of the GPU kernels, for what is traced inside the `with`.

    False turns a kernel off, so that XLA stands in. True is for compiling for a card that is not
    there: never train with it, since the bound on the norms would then be unchecked.

    Args:
        verdicts: `kernels=` for jaxdp's own, and `attention=` for cuDNN's.

    Returns:
        A context manager.

    Example:
        >>> with jaxdp.assume_self_checks(kernels=False):
        ...     jaxdp.per_example_grad(jnp.dot)(jnp.ones(1), jnp.ones((2, 1))).norms().tolist()
        [1.0, 1.0]
    """
    token = _assumed.set(_assumed.get() | verdicts)
    try:
        yield
    finally:
        _assumed.reset(token)


def passes(name: str, check: Callable[[], bool]) -> bool:
    return _assumed.get()[name] if name in _assumed.get() else check()
