"""Reads a pretrained model's weights, and holds them as its way of tuning needs."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxdp.devices.mesh import shard_parameters
from jaxdp.errors import InputError, require_count, spelt
from jaxdp.models.layers import stack_blocks
from jaxdp.models.pretrained import files, layout
from jaxdp.models.pretrained.tuned import is_block

Flat = dict[layout.Path, Any]


def read_weights(
    source: Path, family: layout.Family, shapes: Flat, optional: Sequence[str] = ()
) -> Flat:
    """The layers named in `optional` are left out if the files lack them."""

    def plain(name: str) -> str:
        # The first BERTs call a norm's scale gamma, and its bias beta.
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
        return name.removeprefix(f"{family.prefix}.")

    tensors = {plain(name): tensor for name, tensor in files.read_tensors(source).items()}
    weights = {}
    for path, expected in shapes.items():
        name = family.tensor_name(path)
        tensor = tensors.pop(plain(name), None)
        if tensor is None and path[0] in optional:
            continue
        if tensor is not None and tensor.dtype.kind not in "iub":
            weights[path] = family.from_file(path, tensor.astype(np.float32))
        if path not in weights or weights[path].shape != expected.shape:
            raise InputError(
                f"{source} lacks the tensor {name}, or holds it in another shape or quantised. "
                "Use the unquantised weights that belong with its config.json."
            )
    # Checkpoints may also hold masks and tied copies, but no more tensors of the kinds that were
    # read.
    kinds = {re.sub(r"\d+", "", plain(family.tensor_name(path))) for path in weights}
    if spare := [name for name in tensors if re.sub(r"\d+", "", name) in kinds]:
        raise InputError(
            f"{source} holds {spare[0]}, of a layer that its config.json lacks. "
            "Use the model's own one."
        )
    return weights


def shapes_of(module: Any, inputs: Any) -> Flat:
    return traverse_util.flatten_dict(
        jax.eval_shape(module.init, jax.random.key(0), inputs)["params"]
    )


def tuning_fields(
    module: Any,
    family: layout.Family,
    shapes: Flat,
    lora_rank: int | None,
    lora_layers: Sequence[str] | None,
    biases_only: bool,
) -> dict[str, Any]:
    """Checks a way of tuning, before any weights are downloaded."""
    if lora_rank is not None:
        require_count(1, lora_rank=lora_rank)
        if lora_rank > module.width:
            raise InputError(
                f"{spelt('lora_rank')}={lora_rank} exceeds the model's width. "
                f"Use at most {module.width}."
            )
    if lora_layers is not None and lora_rank is None:
        raise InputError(f"{spelt('lora_layers')} needs adapters. Give {spelt('lora_rank')}=8.")
    if biases_only and lora_rank:
        raise InputError(f"Give {spelt('biases_only')} or {spelt('lora_rank')}, and not both.")
    if biases_only and not any(path[-1] == "bias" for path in shapes):
        raise InputError(f"This model has no biases to train. Give {spelt('lora_rank')}=8 instead.")
    return {
        "lora_rank": lora_rank and int(lora_rank),
        "lora_layers": None if lora_layers is None else _layers_named(lora_layers, family, shapes),
        "biases_only": biases_only,
    }


def held(module: Any, read: Callable[[], Flat], is_frozen: bool) -> dict[str, Any]:
    """The `weights` on the devices, and how to `reread` them if they are rounded.

    A frozen matrix is only ever multiplied in the module's type, so it is held in that type.
    """
    exact = functools.partial(_as_tree, module, read)
    is_rounded = is_frozen and module.dtype is not None

    def place(path: Any, tensor: np.ndarray) -> jax.Array:
        narrows = is_rounded and is_block(path[0].key) and path[-1].key == "kernel"
        return shard_parameters(jnp.asarray(tensor.astype(module.dtype) if narrows else tensor))

    return {
        "weights": jax.tree.map_with_path(place, exact()),
        "reread": exact if is_rounded else None,
    }


def _as_tree(module: Any, read: Callable[[], Flat]) -> Any:
    weights = traverse_util.unflatten_dict(read())
    return stack_blocks(weights, module.layers) if module.scan else weights


def _layers_named(names: Sequence[str], family: layout.Family, shapes: Flat) -> tuple[str, ...]:
    """By our names, or by the ends of those in transformers."""
    dense = [path[1] for path in shapes if path[0] == "Block_0" and path[-1] == "kernel"]
    chosen = set()
    for name in names.split(",") if isinstance(names, str) else names:
        name = name.strip().lower()
        found = [one for one in dense if f".{family.in_block[one]}".endswith(f".{name}")]
        if name not in dense and not found:
            raise InputError(
                f"{spelt('lora_layers')} has '{name}', which this model lacks. "
                f"Use some of: {', '.join(dense)}."
            )
        chosen |= {name} if name in dense else {*found}
    if not chosen:
        raise InputError(f"{spelt('lora_layers')} is empty. Use some of: {', '.join(dense)}.")
    return tuple(sorted(chosen))
