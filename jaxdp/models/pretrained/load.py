"""Loads a model of the GPT-2 or the Llama family."""

import os
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxdp.devices.mesh import shard_parameters
from jaxdp.errors import InputError, require_count, spelt
from jaxdp.models.layers import stack_blocks
from jaxdp.models.pretrained import files
from jaxdp.models.pretrained.families import DTYPES, FAMILIES, Family
from jaxdp.models.pretrained.language_model import LanguageModel


def load_language_model(
    name: str | os.PathLike[str],
    *,
    lora_rank: int | None = None,
    dtype: str = "float32",
    scan: bool = False,
    remat: bool = False,
) -> LanguageModel:
    """A pretrained model with its tokenizer.

    It has no dropout, and nothing in its files is executed.

    Args:
        name: a model on the Hugging Face Hub, or a folder with config.json, tokenizer.json and
            safetensors.
        lora_rank: if given, only adapters of this rank are trained, one on each dense layer.
        dtype: "float32" or "bfloat16", for the matrix products. Trained weights stay float32.
        scan: stack the layers' weights, and compile one layer for all. Exports are the same.
        remat: recompute each layer in the backward pass, to save memory.

    Returns:
        The model, with its `tokenizer`, its `loss`, and methods to generate and export.

    Example:
        >>> model = jaxdp.load_language_model("distilbert/distilgpt2", lora_rank=4)
        >>> adapters = model.init(jax.random.key(0))
        >>> len(model.generate(adapters, ["Once upon a"], 3))
        1
    """
    if dtype not in DTYPES:
        raise InputError(f"{spelt('dtype')}={dtype} is unknown. Use one of: {', '.join(DTYPES)}.")
    name = os.fspath(name)
    config = files.read_config(files.locate(name, weights=False))
    if (family := FAMILIES.get(str(config.get("model_type")))) is None:
        raise InputError(
            f"{name} is of type {config.get('model_type')!r}. Use a model of type gpt2 or llama."
        )
    try:
        module = family.build(config, DTYPES[dtype])
        shapes = jax.eval_shape(module.init, jax.random.key(0), jnp.zeros(1, jnp.int32))["params"]
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise InputError(
            f"The config.json of {name} lacks a size, or has a wrong one ({error}). Restore it."
        ) from error
    if lora_rank is not None:
        require_count(1, lora_rank=lora_rank)
        if lora_rank > module.width:
            raise InputError(
                f"{spelt('lora_rank')}={lora_rank} exceeds the model's width. "
                f"Use at most {module.width}."
            )
    source = files.locate(name, weights=True)
    tokenizer = files.read_tokenizer(source)
    if tokenizer.size > module.vocabulary:
        raise InputError(
            f"The tokenizer of {name} has more tokens than its model. "
            "Use the model's own tokenizer.json."
        )
    weights = _read_weights(source, family, shapes)
    return LanguageModel(
        module.clone(scan=scan, remat=remat),
        tokenizer=tokenizer,
        lora_rank=lora_rank and int(lora_rank),
        weights=jax.tree.map(
            _on_devices, stack_blocks(weights, module.layers) if scan else weights
        ),
        family=family,
        source=source,
        name=str(source) if Path(name).expanduser().is_dir() else name,
    )


def _on_devices(tensor: Any) -> jax.Array:
    return shard_parameters(jnp.asarray(tensor))


def _read_weights(source: Path, family: Family, shapes: Any) -> Any:
    tensors = {
        key.removeprefix(f"{family.prefix}."): tensor
        for key, tensor in files.read_tensors(source).items()
    }
    weights = {}
    for path, expected in traverse_util.flatten_dict(shapes).items():
        name = family.tensor_name(path)
        tensor = tensors.pop(name.removeprefix(f"{family.prefix}."), None)
        if (
            tensor is None
            or family.orient(path, tensor).shape != expected.shape
            or tensor.dtype.kind in "iub"
        ):
            raise InputError(
                f"{source} lacks the tensor {name}, or holds it in another shape or quantised. "
                "Use the unquantised weights that belong with its config.json."
            )
        weights[path] = family.orient(path, tensor).astype(jnp.float32)
    # Checkpoints may also hold masks and tied copies, but no more tensors of the kinds that were
    # read.
    kinds = {
        re.sub(r"\d+", "", family.tensor_name(path).removeprefix(f"{family.prefix}."))
        for path in weights
    }
    if spare := [name for name in tensors if re.sub(r"\d+", "", name) in kinds]:
        raise InputError(
            f"{source} holds {spare[0]}, of a layer that its config.json lacks. "
            "Use the model's own one."
        )
    return traverse_util.unflatten_dict(weights)
