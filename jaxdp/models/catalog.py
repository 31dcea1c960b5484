"""Finds the model that `--model` names, and fits it to the data."""

import dataclasses
from typing import Any

from jaxdp.errors import InputError
from jaxdp.models.model import Model
from jaxdp.models.pretrained import files
from jaxdp.models.pretrained.families import dtype_named
from jaxdp.models.pretrained.vocabularies import read_tokenizer
from jaxdp.models.pretrained_spec import HUB_PREFIX, PRETRAINED, check_kind
from jaxdp.models.registry import MODELS
from jaxdp.models.row_specs import CUSTOM
from jaxdp.models.spec import ModelSpec, Request, Tuning
from jaxdp.models.tokenizer import BYTES, Record, Tokenizer, commonest_words
from jaxdp.tasks.classification import CLASSIFICATION
from jaxdp.tasks.task import Task
from jaxdp.user_code import names_code


def spec_of(name: str) -> ModelSpec:
    """For a built-in name, "hf:NAME" or "FILE.py:FUNCTION"."""
    if name.startswith(HUB_PREFIX):
        return PRETRAINED
    if names_code(name):
        return CUSTOM
    if name not in MODELS:
        raise InputError(
            f"--model={name} is unknown. "
            f"Use one of: {', '.join(MODELS)}, hf:NAME or FILE.py:FUNCTION."
        )
    return MODELS[name]


def tokenizer_for(name: str, public: list[Record]) -> Tokenizer:
    spec = spec_of(name)
    if spec.reads_words:
        return commonest_words(public)
    if spec.is_pretrained:
        check_kind(name, has_tokens=True)
        return read_tokenizer(files.locate(name.removeprefix(HUB_PREFIX), weights=False))
    return BYTES


def build(
    name: str,
    shape: tuple[int, ...],
    num_classes: int,
    task: Task = CLASSIFICATION,
    lora_rank: int | None = None,
    dtype: str = "float32",
    scan: bool = False,
    remat: bool = False,
    **tuning: Any,
) -> Model:
    """Makes the model that a name stands for.

    Args:
        name: as for `--model`.
        shape: of one example.
        num_classes: the outputs for each label. For text, it is the vocabulary's size.
        task: owns the loss and the metrics.
        lora_rank, dtype, scan, remat: as for `load_language_model`.
        tuning: for hf:NAME, the other flags on how to tune it, such as `freeze=True`.

    Returns:
        The model, with no weights yet.

    Example:
        >>> build("mlp", (8, 8), num_classes=10).module.widths
        (128,)
    """
    if not isinstance(task, Task):
        raise InputError(f"task={task!r} is no task. Give one such as jaxdp.tasks.Regression().")
    narrow = dtype_named(dtype)
    spec, has_tokens = spec_of(name), task.label_kind == "tokens"
    if spec.takes == "tokens" and not has_tokens:
        raise InputError(
            f"--model={name} needs text, or rows of tokens with the next as labels. "
            "Use --model=mlp."
        )
    if spec.takes in ("rows", "images") and has_tokens:
        raise InputError(
            f"--model={name} needs one label per row, and this data has one per token. "
            "Use --model=gpt."
        )
    if (scan or remat) and not spec.has_blocks:
        raise InputError(
            f"--model={name} has no stack of like layers to scan or recompute. Drop the flag."
        )
    side = spec.least_side
    if spec.takes == "images" and (len(shape) not in (2, 3) or min(shape[:2]) < side):
        raise InputError(
            f"--model={name} needs images of at least {side}×{side}, as (height, "
            "width[, channels]), "
            f"and these examples have shape {shape}. Use --model=mlp."
        )
    model = spec.build(
        Request(name, shape, num_classes, task, narrow, Tuning(lora_rank, **tuning), scan, remat)
    )
    return dataclasses.replace(model, task=task)
