"""A run's folder. Everything outside `private/` is covered by the guarantee or named as public."""

import dataclasses
import math
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization, traverse_util
from safetensors import numpy as safetensors

import jaxdp
from jaxdp.accounting.blogs import WHY_NOT_PRIVATE
from jaxdp.data.dataset import Dataset
from jaxdp.models.features import Backbone, OnFeatures
from jaxdp.models.lstm import LSTM
from jaxdp.models.model import Model
from jaxdp.models.pretrained.language_model import LanguageModel
from jaxdp.models.saved import FORMAT_VERSION
from jaxdp.reports.events import write_events
from jaxdp.reports.figures import plot_accuracy
from jaxdp.reports.folders import publishing, write_json
from jaxdp.reports.samples import write_samples
from jaxdp.reports.statement import write_statement
from jaxdp.training.outcome import Outcome


def summarize(data: str, dataset: Dataset, outcome: Outcome) -> dict[str, Any]:
    """The content of result.json."""
    first, *_, last = outcome.curve
    return {
        "format_version": FORMAT_VERSION,
        **quality(dataset, first.loss, last.loss, last.accuracy),
        "privacy": outcome.guarantee and dataclasses.asdict(outcome.guarantee),
        **({"claimed_epsilon": outcome.claim.epsilon, "why_no_privacy": WHY_NOT_PRIVATE} if outcome.claim else {}),
        **({"block_sizes": outcome.block_sizes} if outcome.block_sizes else {}),
        **({"tune": outcome.grid} if outcome.grid else {}),
        "curve": named_curve(dataset, [point._asdict() for point in outcome.curve]),
        **describe(data, dataset, outcome.model, dataclasses.asdict(outcome.settings)),
    }


def named_curve(dataset: Dataset, points: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{dataset.metric.key if name == "accuracy" else name: x for name, x in point.items()} for point in points]


def quality(dataset: Dataset, first_loss: float, last_loss: float, accuracy: float) -> dict[str, float]:
    split = dataset.held_out_name
    if dataset.is_regression:
        return {f"{split}_r2": accuracy, f"{split}_rmse": math.sqrt(last_loss)}
    losses = {f"initial_{split}_perplexity": first_loss, f"{split}_perplexity": last_loss} if dataset.is_text else {}
    return {f"{split}_accuracy": accuracy} | {name: math.exp(min(loss, 700)) for name, loss in losses.items()}


def describe(data: str, dataset: Dataset, model: Model, settings: dict[str, Any]) -> dict[str, Any]:
    """What was run, on what: all that `jaxdp predict` needs beside the weights."""
    # A user's guarantee covers how many rows they have.
    unit, count = (
        ("examples", len(dataset.train.labels)) if dataset.users is None else ("users", len(np.unique(dataset.users)))
    )
    extractor = model.extractor if isinstance(model, OnFeatures) else None
    return {
        "treated_as_public": [f"the number of training {unit}", *dataset.public_facts()],
        "settings": {"data": data, **settings, **vars(dataset.form), "validation_size": dataset.validation_size},
        "data": {
            f"num_{unit}": count,
            "num_classes": dataset.num_classes,
            "classes": dataset.classes,
            "input_shape": dataset.train.inputs.shape[1:],
            "input_dtype": dataset.train.inputs.dtype.name,
            "is_text": dataset.is_text,
            "schema": dataset.table and dataclasses.asdict(dataset.table.schema),
        },
        "model": {"label_scale": model.scale, "backbone": extractor.name if isinstance(extractor, Backbone) else None},
        **environment(),
    }


def environment() -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in ("jax", "flax", "optax", "dp-accounting")}
    place = {"device": jax.devices()[0].device_kind, "mesh": dict(jax.sharding.get_abstract_mesh().shape) or None}
    return {"versions": {"jaxdp": jaxdp.__version__} | versions} | place


def write(folder: Path, data: str, dataset: Dataset, outcome: Outcome, tensorboard: bool = False) -> dict[str, Any]:
    """Fills a claimed folder."""
    write_json(folder / "private" / "training.json", {"format_version": FORMAT_VERSION} | outcome.private)
    with publishing(folder, sensitive=outcome.guarantee is None) as outbox:
        write_weights(outbox, outcome.model, outcome.params, dataset)
        if outcome.samples:
            write_samples(outbox, outcome.samples, FORMAT_VERSION)
        if tensorboard:
            write_events(outbox, dataset, outcome.curve, outcome.guarantee)
        title = f"{outcome.settings.model} on {Path(data).name}"
        plot_accuracy(outbox / "accuracy.png", outcome.curve, outcome.guarantee, dataset, title)
        write_statement(outbox, outcome.guarantee, outcome.ledger, dataset, outcome.settings.secure)
        result = summarize(data, dataset, outcome)
        write_json(outbox / "result.json", result, 2)
    return result


def write_weights(folder: Path, model: Model, params: Any, dataset: Dataset) -> None:
    if dataset.text and isinstance(model.module, LSTM):
        words = [dataset.text.decode([token]) for token in range(dataset.num_classes)]
        write_json(folder / "vocabulary.json", {"format_version": FORMAT_VERSION, "words": words})
    if isinstance(model, LanguageModel):
        model.export(folder, params)
        return
    if isinstance(model, OnFeatures):
        params = params | serialization.to_state_dict(model.fixed)
    weights = traverse_util.flatten_dict(jax.tree.map(lambda leaf: np.asarray(leaf, order="C"), params), sep="/")
    (folder / "weights.safetensors").write_bytes(safetensors.save(weights, {"format_version": str(FORMAT_VERSION)}))
