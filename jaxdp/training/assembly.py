"""Builds the model that settings name, and computes its frozen features once for a whole run."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.limits import check_size
from jaxdp.errors import InputError
from jaxdp.models import catalog
from jaxdp.models.features import OnFeatures, unchanged, whitened, whitening_shape
from jaxdp.models.model import Model
from jaxdp.models.saved import read_backbone
from jaxdp.plan.plan import Plan
from jaxdp.training.settings import Settings
from jaxdp.transforms.keys import Stream, host_generator
from jaxdp.transforms.whitening import check_channels, fit_whitening

_ROWS_AT_ONCE = 128


def build_model(settings: Settings, dataset: Dataset) -> Model:
    """For resolved settings."""
    shape, name = dataset.train.inputs.shape[1:], str(settings.model)
    if dataset.is_text and (settings.features or settings.whiten or settings.augment):
        raise InputError("Text takes no features, whitening or augmentation. Drop them, or give model=hf:NAME.")
    if settings.augment and len(shape) not in (2, 3):
        raise InputError(f"augment={settings.augment} needs images, and these have shape {shape}. Drop it.")
    options: dict[str, Any] = {"dtype": settings.dtype, "scan": settings.scan_layers, "remat": settings.remat}
    if settings.features:
        backbone, weights, width = read_backbone(settings.features, shape)
        head = catalog.build(name, (width,), dataset.num_classes, False, **options)
        model: Model = OnFeatures.of(head, backbone, (width,), weights)
    else:
        model = catalog.build(name, shape, dataset.num_classes, dataset.is_text, settings.lora_rank, **options)
    if not settings.whiten:
        return model
    model = model if isinstance(model, OnFeatures) else OnFeatures.of(model, unchanged, shape)
    check_channels(np.empty(model.shape).reshape(whitening_shape(model.shape)).shape)
    return model


def extract(model: OnFeatures, dataset: Dataset) -> Dataset:
    """The data set with features for inputs, not yet whitened."""
    check_size("The data, as features,", 4 * len(dataset.train.labels) * math.prod(model.shape))
    return _mapped(model.extractor, model.fixed["features"], dataset)


def with_whitening(model: OnFeatures, features: Dataset, plan: Plan | None, seed: int | None) -> OnFeatures:
    """The statistics are noised and charged by the plan, if there is one."""
    rows, is_blank = features.train.inputs, features.train.labels < 0
    if is_blank.any():  # as an audit's left-out canaries are
        rows = np.where(is_blank, 0, rows.T).T
    if features.users is not None and plan:  # one random row speaks for each user
        order = host_generator(seed, Stream.USERS).permutation(len(rows))
        rows = rows[order[np.unique(features.users[order], return_index=True)[1]]]
    rows = rows.reshape(len(rows), *whitening_shape(model.shape))
    whitening = plan.whiten(rows) if plan else fit_whitening(rows, 0, np.random.default_rng(0))
    return dataclasses.replace(model, fixed=model.fixed | {"whitening": whitening})


def whiten_rows(model: OnFeatures, features: Dataset) -> Dataset:
    return _mapped(whitened, model.fixed["whitening"], features)


def _mapped(function: Callable[[Any, jax.Array], jax.Array], weights: Any, dataset: Dataset) -> Dataset:
    compiled = jax.jit(function)

    def apply(inputs: np.ndarray) -> np.ndarray:
        shape = jax.eval_shape(compiled, weights, inputs[:1]).shape[1:]
        outputs = np.empty((len(inputs), *shape), np.float32)
        for start in range(0, len(inputs), _ROWS_AT_ONCE):
            rows = inputs[np.arange(start, start + _ROWS_AT_ONCE).clip(max=len(inputs) - 1)]
            outputs[start : start + _ROWS_AT_ONCE] = np.asarray(compiled(weights, rows))[: len(inputs) - start]
        return outputs

    train, held_out = (Split(apply(inputs), np.asarray(labels)) for inputs, labels in (dataset.train, dataset.held_out))
    return dataclasses.replace(dataset, train=train, held_out=held_out)
