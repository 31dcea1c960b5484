"""Finds a model's folder, and reads its configuration, tokenizer and tensors."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import tokenizers
from safetensors import numpy as safetensors

from jaxdp.errors import InputError
from jaxdp.models.tokenizer import Tokenizer

# What an export copies, so that other libraries tokenize and generate as they did.
COMPANIONS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
)
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def locate(name: str, weights: bool) -> Path:
    """The folder `name`, or else the Hub's model of that name, downloaded with or without its
    weights.
    """
    folder = Path(os.path.expanduser(name))
    if name and folder.is_dir():
        return folder.resolve()
    return _download(name, weights)


@functools.cache
def _download(name: str, weights: bool) -> Path:
    wanted = [
        "config.json",
        *COMPANIONS,
        *([_WEIGHTS, _INDEX, "model-*.safetensors"] if weights else []),
    ]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # the Hub's client raises its own errors and its HTTP library's
        raise InputError(
            f"'{name}' is not a folder, and the Hugging Face Hub did not supply it "
            f"({type(error).__name__}). "
            "Check the name, such as distilbert/distilgpt2, the network, and HF_TOKEN "
            "for a gated model."
        ) from error


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Path]:
    if not path.is_file():
        raise InputError(
            f"{path} is missing. "
            "Give a whole model as transformers saves it, with config.json, tokenizer.json "
            "and safetensors weights, such as a run's model/ folder."
        )
    try:
        yield path
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(
            f"{path} is truncated or damaged ({error}). Download or save it again."
        ) from error


def read_config(folder: Path) -> dict[str, Any]:
    with _reading(folder / "config.json") as path:
        return {**json.loads(path.read_bytes())}


def read_tokenizer(folder: Path) -> Tokenizer:
    config = read_config(folder)
    with _reading(folder / "tokenizer.json") as path:
        found = tokenizers.Tokenizer.from_file(str(path))
    found.no_truncation()
    found.no_padding()
    found.encode_special_tokens = True  # a record that spells out a control token stays text
    end: Any = config.get("eos_token_id")
    end = end[0] if isinstance(end, list) and end else end
    start = end if config.get("bos_token_id") is None else config["bos_token_id"]
    size = found.get_vocab_size()
    if not all(isinstance(token, int) and 0 <= token < size for token in (start, end)):
        raise InputError(
            f"{folder / 'config.json'} names no end token in the vocabulary. Set its eos_token_id."
        )
    return Tokenizer(
        lambda text: found.encode(text, add_special_tokens=False).ids,
        found.decode,
        size,
        start,
        end,
    )


def read_tensors(folder: Path) -> dict[str, np.ndarray]:
    names = {_WEIGHTS}
    tensors: dict[str, np.ndarray] = {}
    if (folder / _INDEX).exists():
        with _reading(folder / _INDEX) as path:
            names = set(json.loads(path.read_bytes())["weight_map"].values())
    for name in names:
        with _reading(folder / Path(name).name) as path:
            tensors |= safetensors.load_file(path)
    return tensors
