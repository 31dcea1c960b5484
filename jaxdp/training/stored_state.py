"""A run's state as named arrays on the host, and back."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.devices.hosts import on_every_host
from jaxdp.errors import InputError
from jaxdp.training.step import State


def named_arrays(state: State) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(on_every_host(state))
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf)
        for path, leaf in leaves
    }


def digest_of(tree: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        digest.update(np.asarray(on_every_host(leaf)).tobytes())
    return digest.hexdigest()


def refilled(state: State, arrays: dict[str, np.ndarray]) -> State:
    """A state like `state`, on the same devices, with the values that `named_arrays` gave."""

    def refill(path: Any, like: jax.Array) -> jax.Array:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        # Format 1 kept none, and zeros are its blank.
        if name not in arrays and name.endswith("/receipt"):
            return jnp.zeros_like(like)
        if name not in arrays or (arrays[name].shape, arrays[name].dtype) != (
            like.shape,
            like.dtype,
        ):
            raise InputError(
                f"The checkpoint does not fit this model or optimizer, at {name}. "
                "Restore the old one."
            )
        if like.is_fully_addressable:
            return jax.device_put(
                arrays[name], like.sharding if like.committed else None, may_alias=False
            )
        return jax.make_array_from_callback(like.shape, like.sharding, arrays[name].__getitem__)

    return jax.tree.map_with_path(refill, state)
