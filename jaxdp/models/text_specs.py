"""The language models."""

import functools
from typing import Any

import jax.numpy as jnp

from jaxdp.errors import InputError
from jaxdp.models import gpt, lstm
from jaxdp.models.model import Model
from jaxdp.models.pretrained.load import load_language_model
from jaxdp.models.spec import ModelSpec, Recipe, Request

HUB_PREFIX = "hf:"


def _lstm(request: Request, tied: bool) -> Model:
    return Model(lstm.LSTM(request.num_classes, tied=tied), compute_dtype=request.dtype)


def _gpt(request: Request) -> Model:
    (length,) = request.shape
    return Model(
        gpt.GPT(
            request.num_classes, length, dtype=request.dtype, scan=request.scan, remat=request.remat
        )
    )


def _pretrained(request: Request) -> Model:
    model = load_language_model(
        request.name.removeprefix(HUB_PREFIX),
        lora_rank=request.lora_rank,
        dtype=jnp.dtype(request.dtype or "float32").name,
        scan=request.scan,
        remat=request.remat,
    )
    module: Any = model.module
    (length,) = request.shape
    if length > module.max_length:
        raise InputError(
            f"Rows of {length:,} tokens are too long for this model. "
            f"Use --max_length={module.max_length}."
        )
    if request.num_classes > module.vocabulary:
        raise InputError(
            f"The data holds tokens past the model's {module.vocabulary:,}. "
            "Use the model's tokenizer."
        )
    return model


_FROM_SCRATCH = Recipe(256, 10, "adam", 1e-2)

LSTM = ModelSpec(functools.partial(_lstm, tied=False), _FROM_SCRATCH, "tokens", reads_words=True)
TIED_LSTM = ModelSpec(
    functools.partial(_lstm, tied=True), _FROM_SCRATCH, "tokens", reads_words=True
)
GPT = ModelSpec(_gpt, _FROM_SCRATCH, "tokens", has_blocks=True)
PRETRAINED = ModelSpec(
    _pretrained,
    Recipe(64, 2, "adam", 5e-4),
    "tokens",
    ordinary=Recipe(8, 2, "adam", 1e-4),
    adapted=(Recipe(64, 2, "adam", 3e-3), Recipe(8, 2, "adam", 1e-3)),
    has_blocks=True,
    is_pretrained=True,
)
