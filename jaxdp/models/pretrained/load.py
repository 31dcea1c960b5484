"""Loads a pretrained language model."""

import functools
import os
from collections.abc import Sequence

import jax.numpy as jnp

from jaxdp.errors import InputError
from jaxdp.models.pretrained import families, files, weights
from jaxdp.models.pretrained.decoders import DECODERS
from jaxdp.models.pretrained.language_model import LanguageModel
from jaxdp.models.pretrained.vocabularies import read_tokenizer


def load_language_model(
    name: str | os.PathLike[str],
    *,
    lora_rank: int | None = None,
    lora_layers: Sequence[str] | None = None,
    biases_only: bool = False,
    dtype: str = "float32",
    scan: bool = False,
    remat: bool = False,
) -> LanguageModel:
    """A pretrained model with its tokenizer.

    No code in its files is run, beyond a chat template in a sandbox.

    Args:
        name: a model on the Hugging Face Hub, or a folder with config.json, tokenizer.json and
            safetensors.
        lora_rank: if given, only adapters of this rank are trained, one on each dense layer.
        lora_layers: only these layers get one, such as `["query", "value"]`.
        biases_only: train only the biases.
        dtype: "float32" or "bfloat16", for the matrix products. Trained weights stay float32,
            and frozen matrices are held in this type.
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
    name, narrow = os.fspath(name), families.dtype_named(dtype)
    config, family = families.find(name, DECODERS)
    with families.trusting_config(name):
        module = family.build(config, narrow)
        shapes = weights.shapes_of(module, jnp.zeros(1, jnp.int32))
    tuning = weights.tuning_fields(module, family, shapes, lora_rank, lora_layers, biases_only)
    source = files.locate(name, weights=True)
    tokenizer = read_tokenizer(source)
    if tokenizer.size > module.vocabulary:
        raise InputError(
            f"The tokenizer of {name} has more tokens than its model. "
            "Use the model's own tokenizer.json."
        )
    module = module.clone(scan=scan, remat=remat)
    read = functools.partial(weights.read_weights, source, family, shapes)
    return LanguageModel(
        module,
        tokenizer=tokenizer,
        family=family,
        source=source,
        name=files.lasting_name(name),
        **tuning,
        **weights.held(module, read, bool(lora_rank or biases_only)),
    )
