"""The one writer of a model and its metrics.

It never sees a row. It takes a data set's outline and a run's noisy results, and checks that the
ledger has paid for them. So everything outside `private/` is covered by the guarantee, or is named
as public.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization, traverse_util
from safetensors import numpy as safetensors

import jaxdp
from jaxdp.accounting.blogs import WHY_NOT_PRIVATE
from jaxdp.data.outline import Outline
from jaxdp.models.features import Backbone, OnFeatures, as_one_classifier, pretrained_encoder
from jaxdp.models.model import Model
from jaxdp.models.pretrained.classifier import Classifier
from jaxdp.models.pretrained.tuned import Pretrained
from jaxdp.models.saved import FORMAT_VERSION
from jaxdp.reports.events import write_events
from jaxdp.reports.figures import plot_accuracy
from jaxdp.reports.folders import publishing, write_json
from jaxdp.reports.quality import baseline_fields, group_fields, quality_fields, write_report
from jaxdp.reports.samples import write_samples
from jaxdp.reports.statement import write_statement
from jaxdp.tasks.classification import Classification
from jaxdp.training.outcome import Outcome


def write(
    folder: Path, data: str, outline: Outline, outcome: Outcome, tensorboard: bool = False
) -> dict[str, Any]:
    """Fills a claimed folder, and gives the content of result.json."""
    exact = metrics(outline, [point._asdict() for point in outcome.exact_curve])
    exact |= quality_fields(outline, outcome.exact_quality)
    write_private(folder, exact | group_fields(outline, outcome.exact_groups) | outcome.private)
    with publishing(folder, sensitive=outcome.guarantee is None) as outbox:
        return _publish(
            outbox,
            data,
            outline,
            dataclasses.replace(
                outcome, private={}, exact_curve=(), exact_quality=None, exact_groups=(), tracked=()
            ),
            tensorboard,
        )


def write_private(folder: Path, facts: dict[str, Any]) -> None:
    write_json(folder / "private" / "training.json", {"format_version": FORMAT_VERSION} | facts)


def _publish(
    outbox: Path, data: str, outline: Outline, outcome: Outcome, tensorboard: bool
) -> dict[str, Any]:
    write_statement(outbox, outcome.guarantee, outcome.ledger, outline)
    write_weights(outbox, outcome.model, outcome.params, outline)
    if outcome.samples:
        write_samples(outbox, outcome.samples, FORMAT_VERSION)
    if tensorboard:
        write_events(outbox, outline.metric, outcome.curve, outcome.guarantee)
    title = f"{outcome.settings['model']} on {Path(data).name}"
    plot_accuracy(outbox / "accuracy.png", outcome.curve, outcome.guarantee, outline.metric, title)
    result = {
        "format_version": FORMAT_VERSION,
        **metrics(outline, [point._asdict() for point in outcome.curve]),
        "metric_noise": outcome.metric_noise,
        **quality_fields(outline, outcome.quality),
        **group_fields(outline, outcome.groups),
        "privacy": outcome.guarantee and dataclasses.asdict(outcome.guarantee),
        **(
            {"claimed_epsilon": outcome.claim.epsilon, "why_no_privacy": WHY_NOT_PRIVATE}
            if outcome.claim
            else {}
        ),
        **({"block_sizes": outcome.block_sizes} if outcome.block_sizes else {}),
        **({"tune": outcome.grid} if outcome.grid else {}),
        **describe(data, outline, outcome.model, outcome.settings),
    }
    write_report(outbox, title, outline, outcome)
    write_json(outbox / "result.json", result, 2)
    return result


def metrics(outline: Outline, curve: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The last point's figures by their names, and the whole curve.

    Each point has an accuracy and a loss.
    """
    split, key, first, last = outline.metric.split, outline.metric.key, curve[0], curve[-1]
    found = {f"{split}_{key}": last["accuracy"]}
    initial_loss = None if first.get("step") else first["loss"]
    found |= outline.metric.task.figures(split, last["loss"], initial_loss)
    found |= baseline_fields(outline, last["accuracy"], last["loss"])
    return found | {
        "curve": [
            {key if name == "accuracy" else name: x for name, x in one.items()} for one in curve
        ]
    }


def describe(data: str, outline: Outline, model: Model, settings: dict[str, Any]) -> dict[str, Any]:
    """What was run, on what: all that `jaxdp predict` needs beside the weights."""
    extractor = model.extractor if isinstance(model, OnFeatures) else None
    return {
        "treated_as_public": outline.treated_as_public,
        "settings": {
            "data": data,
            **settings,
            **vars(outline.options),
            "validation_size": outline.validation_size,
        },
        "data": {
            f"num_{outline.unit}": outline.count,
            "is_count_noisy": outline.is_count_noisy,
            "num_classes": outline.num_classes,
            "classes": outline.classes,
            "input_shape": outline.input_shape,
            "input_dtype": outline.input_dtype,
            "input_scales": outline.input_scales,
            "is_text": outline.metric.task.label_kind == "tokens",
            "record_form": outline.record_form,
            "schema": outline.schema and dataclasses.asdict(outline.schema),
        },
        "model": {
            "label_scale": model.task.scale,
            "correction": model.task.correction if isinstance(model.task, Classification) else None,
            "backbone": extractor.name if isinstance(extractor, Backbone) else None,
        },
        **environment(),
    }


def environment() -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in ("jax", "flax", "optax", "dp-accounting")}
    place = {
        "device": jax.devices()[0].device_kind,
        "mesh": dict(jax.sharding.get_abstract_mesh().shape) or None,
    }
    return {"versions": {"jaxdp": jaxdp.__version__} | versions} | place


def write_weights(folder: Path, model: Model, params: Any, outline: Outline) -> None:
    if outline.words:
        write_json(
            folder / "vocabulary.json", {"format_version": FORMAT_VERSION, "words": outline.words}
        )
    if isinstance(model, OnFeatures) and (encoder := pretrained_encoder(model)):
        model = as_one_classifier(model, encoder, params)
        params = model.weights
    if isinstance(model, Classifier):
        model = dataclasses.replace(model, classes=outline.classes)
    if isinstance(model, Pretrained):
        model.export(folder, params)
        return
    if isinstance(model, OnFeatures):
        params = params | serialization.to_state_dict(model.fixed)
    weights = traverse_util.flatten_dict(
        jax.tree.map(lambda leaf: np.asarray(leaf, order="C"), params), sep="/"
    )
    (folder / "weights.safetensors").write_bytes(
        safetensors.save(weights, {"format_version": str(FORMAT_VERSION)})
    )
