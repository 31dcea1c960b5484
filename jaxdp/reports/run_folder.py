"""A run's folder. Everything outside `private/` is covered by the guarantee or named as public."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from safetensors import numpy as safetensors

import jaxdp
from jaxdp.accounting.blogs import WHY_NOT_PRIVATE
from jaxdp.data.dataset import Dataset
from jaxdp.errors import InputError
from jaxdp.models.model import Model
from jaxdp.models.pretrained.language_model import LanguageModel
from jaxdp.reports.figures import plot_accuracy
from jaxdp.training.run import Outcome
from jaxdp.training.settings import Settings

FORMAT_VERSION = 1


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"out={folder} already exists, and is never overwritten. Name a new or empty folder.")


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Holds the folder during training, so that a second run cannot take it too."""
    check_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    private = folder / "private"
    private.mkdir(mode=0o700)
    try:
        yield
    finally:
        if not any(private.iterdir()):  # the run ended early, so the name is free again
            private.rmdir()


def summarize(data: str, dataset: Dataset, outcome: Outcome) -> dict[str, Any]:
    """The content of result.json."""
    split, (first, *_, last) = dataset.held_out_name, outcome.curve
    quality = {f"{split}_accuracy": last.accuracy}
    if dataset.is_text:
        for name, point in ((f"initial_{split}_perplexity", first), (f"{split}_perplexity", last)):
            quality[name] = math.exp(min(point.loss, 700))
    return {
        "format_version": FORMAT_VERSION,
        **quality,
        "privacy": outcome.guarantee and dataclasses.asdict(outcome.guarantee),
        **({"claimed_epsilon": outcome.claim.epsilon, "why_no_privacy": WHY_NOT_PRIVATE} if outcome.claim else {}),
        **({"block_sizes": outcome.block_sizes} if outcome.block_sizes else {}),
        "curve": [point._asdict() for point in outcome.curve],
        **describe(data, dataset, outcome.settings),
    }


def describe(data: str, dataset: Dataset, settings: Settings) -> dict[str, Any]:
    """What was run, on what."""
    return {
        "settings": {
            "data": data,
            **dataclasses.asdict(settings),
            **(dataclasses.asdict(dataset.text.form) if dataset.text else {}),
            "validation_size": len(dataset.held_out.labels) if dataset.held_out_name == "validation" else None,
        },
        "data": {
            "num_examples": len(dataset.train.labels),
            "num_classes": dataset.num_classes,
            "input_shape": dataset.train.inputs.shape[1:],
            "input_dtype": dataset.train.inputs.dtype.name,
        },
        **environment(),
    }


def environment() -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in ("jax", "flax", "optax", "dp-accounting")}
    return {"versions": {"jaxdp": jaxdp.__version__} | versions, "device": jax.devices()[0].device_kind}


def write(folder: Path, data: str, dataset: Dataset, outcome: Outcome) -> dict[str, Any]:
    """Fills a claimed folder. result.json comes last, so that it marks a finished run."""
    write_weights(folder, outcome.model, outcome.params)
    write_json(folder / "private" / "training.json", {"format_version": FORMAT_VERSION} | outcome.private)
    title = f"{outcome.settings.model} on {Path(data).name}"
    plot_accuracy(folder / "accuracy.png", outcome.curve, outcome.guarantee, dataset.held_out_name, title)
    result = summarize(data, dataset, outcome)
    write_json(folder / "result.json", result, 2)
    return result


def write_weights(folder: Path, model: Model, params: Any) -> None:
    if isinstance(model, LanguageModel):
        model.export(folder, params)
        return
    weights = traverse_util.flatten_dict(jax.tree.map(np.ascontiguousarray, params), sep="/")
    (folder / "weights.safetensors").write_bytes(safetensors.save(weights, {"format_version": str(FORMAT_VERSION)}))


def write_json(path: Path, content: dict[str, Any], indent: int | None = None) -> None:
    path.write_text(json.dumps(content, indent=indent) + "\n", encoding="utf-8")
