"""Finds a model's family from its config.json, and makes its module."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from jaxdp.errors import InputError, spelt
from jaxdp.models.pretrained import files
from jaxdp.models.pretrained.decoders import DECODERS
from jaxdp.models.pretrained.encoders import ENCODERS
from jaxdp.models.pretrained.layout import Config, Family

DTYPES = {"float32": None, "bfloat16": jnp.bfloat16}
FAMILIES = DECODERS | ENCODERS


def dtype_named(name: str) -> Any:
    if name not in DTYPES:
        raise InputError(f"{spelt('dtype')}={name} is unknown. Use one of: {', '.join(DTYPES)}.")
    return DTYPES[name]


def find(name: str, known: Mapping[str, Family] = FAMILIES) -> tuple[Config, Family]:
    config = files.read_config(files.locate(name, weights=False))
    if (family := known.get(str(config.get("model_type")))) is None:
        raise InputError(
            f"{name} is of type {config.get('model_type')!r}. "
            f"Use a model of one of these types: {', '.join(known)}."
        )
    return config, family


@contextlib.contextmanager
def trusting_config(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, ArithmeticError, IndexError) as error:
        raise InputError(
            f"The config.json of {name} lacks a size, or has a wrong one ({error}). Restore it."
        ) from error


def from_config(config: dict[str, Any], dtype: str = "float32") -> Any:
    """Makes a published architecture with no weights, such as to work out its memory.

    Args:
        config: the content of its config.json.
        dtype: as for `load_language_model`.

    Returns:
        A flax module.

    Example:
        >>> sizes = {"vocab_size": 9, "n_positions": 8, "n_embd": 8, "n_layer": 3, "n_head": 1}
        >>> from_config({"model_type": "gpt2", **sizes}).layers
        3
    """
    return FAMILIES[config["model_type"]].build(config, DTYPES[dtype])
