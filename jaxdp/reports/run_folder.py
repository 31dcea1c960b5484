"""A run's folder. Everything outside `private/` is covered by the guarantee or named as public."""

import contextlib
import dataclasses
import json
import math
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
from flax import serialization, traverse_util
from safetensors import numpy as safetensors

import jaxdp
from jaxdp.accounting.blogs import WHY_NOT_PRIVATE
from jaxdp.data.dataset import Dataset
from jaxdp.errors import InputError
from jaxdp.models.features import Backbone, OnFeatures
from jaxdp.models.lstm import LSTM
from jaxdp.models.model import Model
from jaxdp.models.pretrained.language_model import LanguageModel
from jaxdp.models.saved import FORMAT_VERSION
from jaxdp.reports.figures import plot_accuracy
from jaxdp.reports.samples import write_samples
from jaxdp.reports.statement import write_statement
from jaxdp.training.outcome import Outcome

_STARTED = ("private", "tensorboard")  # what a run leaves if it is killed


def check_unused(folder: Path, resumes: bool = False) -> None:
    if folder.exists() and (not folder.is_dir() or any(not (resumes and x.name in _STARTED) for x in folder.iterdir())):
        can_resume = (folder / "private" / "checkpoints").exists() and not resumes
        fix = "Name a new or empty folder" + ", or give --resume" * can_resume
        raise InputError(f"out={folder} already exists, and is never overwritten. {fix}.")


@contextlib.contextmanager
def claimed(folder: Path, resumes: bool = False) -> Iterator[None]:
    """Holds the folder during training, so that a second run cannot take it too."""
    if not resumes:
        check_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    private = folder / "private"
    private.mkdir(mode=0o700, exist_ok=resumes)
    private.chmod(0o700)  # a copy may have lost it
    try:
        lock = filelock.FileLock(private / "lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(f"out={folder} is in use by a run that is still going. Stop that one first.") from error
    try:
        with lock:
            yield
    finally:
        (private / "lock").unlink(missing_ok=True)
        if not any(private.iterdir()):  # the run ended early, so the name is free again
            private.rmdir()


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
    return [{dataset.metric_key if name == "accuracy" else name: x for name, x in point.items()} for point in points]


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


def write(folder: Path, data: str, dataset: Dataset, outcome: Outcome) -> dict[str, Any]:
    """Fills a claimed folder. result.json comes last, so that it marks a finished run."""
    write_weights(folder, outcome.model, outcome.params, dataset)
    if outcome.samples:
        write_samples(folder, outcome.samples, FORMAT_VERSION)
    write_json(folder / "private" / "training.json", {"format_version": FORMAT_VERSION} | outcome.private)
    title = f"{outcome.settings.model} on {Path(data).name}"
    plot_accuracy(folder / "accuracy.png", outcome.curve, outcome.guarantee, dataset, title)
    write_statement(folder, outcome.guarantee, outcome.ledger, dataset, outcome.settings.secure)
    result = summarize(data, dataset, outcome)
    write_json(folder / "result.json", result, 2)
    return result


def write_weights(folder: Path, model: Model, params: Any, dataset: Dataset) -> None:
    if dataset.text and isinstance(model.module, LSTM):
        words = [dataset.text.decode([token]) for token in range(dataset.num_classes)]
        write_json(folder / "vocabulary.json", {"format_version": FORMAT_VERSION, "words": words})
    if isinstance(model, LanguageModel):
        for name in ("model", "adapter"):  # half written by a run that was killed
            shutil.rmtree(folder / name, ignore_errors=True)
        model.export(folder, params)
        return
    if isinstance(model, OnFeatures):
        params = params | serialization.to_state_dict(model.fixed)
    weights = traverse_util.flatten_dict(jax.tree.map(lambda leaf: np.asarray(leaf, order="C"), params), sep="/")
    (folder / "weights.safetensors").write_bytes(safetensors.save(weights, {"format_version": str(FORMAT_VERSION)}))


def write_json(path: Path, content: dict[str, Any], indent: int | None = None) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=indent) + "\n", encoding="utf-8")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the name `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
