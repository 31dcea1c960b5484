"""Low-rank adapters (Hu et al. 2022) for a model's dense layers. Their scale, α/r, is 1."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util


def init_adapters(
    key: jax.Array, weights: Any, rank: int, layers: Collection[str] | None = None
) -> Any:
    """Makes low-rank adapters that start by changing nothing.

    Args:
        key: for the first factor of each adapter. The second is zero.
        weights: a model's parameters. Each `kernel` gets an adapter.
        rank: of each adapter.
        layers: if given, only the layers with one of these names get one.

    Returns:
        The variables of the collection "lora", which jaxdp's language models read.

    Example:
        >>> weights = {"up": {"kernel": jnp.ones((4, 6))}}
        >>> init_adapters(jax.random.key(0), weights, 2)["up"]["b"].shape
        (2, 6)
    """
    kernels = {
        path[:-1]: leaf
        for path, leaf in traverse_util.flatten_dict(weights).items()
        if path[-1] == "kernel" and (layers is None or path[-2] in layers)
    }
    adapters = {}
    for (layer, kernel), layer_key in zip(
        sorted(kernels.items()), jax.random.split(key, len(kernels)), strict=True
    ):
        *stack, inputs, outputs = kernel.shape
        adapters[*layer, "a"] = (
            jax.random.normal(layer_key, (*stack, inputs, rank), jnp.float32) / inputs**0.5
        )
        adapters[*layer, "b"] = jnp.zeros((*stack, rank, outputs), jnp.float32)
    return traverse_util.unflatten_dict(adapters)


def merge_adapters(weights: Any, adapters: Any) -> Any:
    """The weights that do alone what `weights` do with `adapters`."""
    merged, parts = traverse_util.flatten_dict(weights), traverse_util.flatten_dict(adapters)
    for layer in {path[:-1] for path in parts}:
        change = jnp.matmul(parts[*layer, "a"], parts[*layer, "b"], precision="highest")
        merged[*layer, "kernel"] = merged[*layer, "kernel"].astype(change.dtype) + change
    return traverse_util.unflatten_dict(merged)
