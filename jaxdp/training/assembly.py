"""Builds the model that settings name, and computes its frozen features once for a whole run."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.limits import check_size
from jaxdp.errors import InputError
from jaxdp.models import catalog
from jaxdp.models.bins import Bins
from jaxdp.models.encoder import Tokens, lengths_before
from jaxdp.models.features import (
    Backbone,
    OnFeatures,
    pretrained_encoder,
    unchanged,
    whitened,
    whitening_shape,
)
from jaxdp.models.model import Model
from jaxdp.models.pretrained.classifier import Classifier
from jaxdp.models.pretrained_spec import kind_of
from jaxdp.models.saved import read_backbone
from jaxdp.models.spec import Tuning
from jaxdp.plan.plan import Plan
from jaxdp.plan.statistics import FEW_ROUNDS, Noise, noisy_scale
from jaxdp.sampling.buckets import edges_for
from jaxdp.tasks.task import Task
from jaxdp.training.centring import fit_affine
from jaxdp.training.config import Config, ExecutionConfig, ModelConfig
from jaxdp.transforms.keys import Key, Stream, host_generator, stream_key
from jaxdp.transforms.whitening import check_channels, fit_whitening

_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 128, 1024
_REACH = 1.5  # the largest norm of an encoder's features, in those of a blank input


class Shapes(NamedTuple):
    """All that a model needs to know of its data."""

    example: tuple[int, ...]
    num_classes: int
    task: Task
    bins: Bins | None


def build_model(config: Config, dataset: Dataset) -> Model:
    """A regression still needs `with_scale`."""
    shape, wanted = dataset.train.inputs.shape[1:], config.model
    is_text, whitens = dataset.is_text or dataset.text, wanted.whiten and not wanted.freeze
    if (is_text or dataset.table) and (wanted.features or whitens or wanted.augment):
        raise InputError("Text and tables take no features, whitening or augmentation. Drop them.")
    if catalog.spec_of(wanted.name).is_pretrained:
        _check_for_pretrained(wanted, dataset)
    if dataset.table and not catalog.spec_of(wanted.name).takes_tables:
        raise InputError(
            f"--model={wanted.name} takes no table. Use linear, mlp or FILE.py:FUNCTION."
        )
    if wanted.augment and len(shape) not in (2, 3):
        raise InputError(
            f"--augment={wanted.augment} needs images, and these have shape {shape}. Drop it."
        )
    bins = Bins(dataset.table.lengths, dataset.table.heights) if dataset.table else None
    shapes = Shapes(shape, dataset.num_classes, dataset.task, bins)
    backbone = read_backbone(wanted.features, shape) if wanted.features else None
    model = assemble(wanted, config.execution, shapes, backbone)
    if (
        wanted.model_dropout
        and not model.has_dropout
        and not catalog.spec_of(wanted.name).runs_user_code
    ):
        raise InputError(f"--model={wanted.name} has no dropout. Drop --model_dropout.")
    return model


def _check_for_pretrained(wanted: ModelConfig, dataset: Dataset) -> None:
    kind, inputs = kind_of(wanted.name), dataset.train.inputs
    if kind == "texts" and not dataset.text:
        raise InputError(
            f"--model={wanted.name} classifies text. Give a table, with --text=COLUMN and "
            "--label=COLUMN."
        )
    if kind == "images" and dataset.table:
        raise InputError(f"--model={wanted.name} classifies images. Give a folder or an array.")
    if wanted.label_words and dataset.options.classes is None:
        raise InputError("--label_words follow the order of --classes. Give those too.")
    if kind == "images" and dataset.has_floats:
        # Of a stream, only the rows that are in memory.
        seen = dataset.held_out.inputs if dataset.is_streamed else inputs
        if seen.min() < 0 or seen.max() > 1:
            raise InputError(
                f"--model={wanted.name} normalises images itself. "
                "Give uint8 pixels, or floats from 0 to 1."
            )


def assemble(
    wanted: ModelConfig,
    execution: ExecutionConfig,
    shapes: Shapes,
    backbone: tuple[Backbone, Any, int] | None,
) -> Model:
    options: dict[str, Any] = {
        "dtype": execution.dtype,
        "scan": execution.scan_layers,
        "remat": execution.remat,
    }
    build: Callable[..., Model] = functools.partial(
        catalog.build, wanted.name, num_classes=shapes.num_classes, task=shapes.task, **options
    )
    if shapes.bins:
        return dataclasses.replace(build((shapes.bins.width,)), bins=shapes.bins)
    if backbone:
        extractor, weights, width = backbone
        model: Model = OnFeatures.of(build((width,)), extractor, (width,), weights)
    else:
        model = build(shapes.example, **Tuning.of(vars(wanted))._asdict())
    if not wanted.whiten:
        return model
    model = (
        model if isinstance(model, OnFeatures) else OnFeatures.of(model, unchanged, shapes.example)
    )
    check_channels(np.empty(model.shape).reshape(whitening_shape(model.shape)).shape)
    return model


def initial_weights(model: Model, dataset: Dataset, seed: Key | None) -> Any:
    key = jax.random.wrap_key_data(stream_key(seed, Stream.MODEL), impl="threefry2x32")
    # Zeros, since a model may set its first weights from its input.
    return model.init(key, jax.numpy.zeros_like(dataset.train.inputs[:1]))


def not_covered(wanted: ModelConfig) -> Iterator[str]:
    """What the model holds before training, which no ε covers."""
    spec = catalog.spec_of(wanted.name)
    if spec.is_pretrained or wanted.features:
        yield "the data that the model was pretrained on"
    if spec.runs_user_code:
        yield "whatever the model's own code holds or reads"


def with_scale(
    model: Model, dataset: Dataset, noise: Noise | None = None, seed: Key | None = None
) -> Model:
    """A regression's labels are scaled as the data set says, or else by statistics with any
    `noise`.
    """
    if not dataset.is_regression:
        return model
    labels = dataset.train.labels
    if dataset.known_scale:
        scale = dataset.known_scale
    elif noise:
        rounds = FEW_ROUNDS if dataset.options.encoding == 1 else None
        values = _one_for_each_user(labels, dataset.users, seed)
        scale = noisy_scale(values, noise, dataset.count, rounds)
    else:
        scale = (
            float(np.nanmean(labels, dtype=np.float64)),
            float(np.nanstd(labels, dtype=np.float64)) or 1.0,
        )
    return dataclasses.replace(model, task=dataclasses.replace(model.task, scale=scale))


def _one_for_each_user(rows: np.ndarray, users: np.ndarray | None, seed: Key | None) -> np.ndarray:
    """A random row speaks for its user."""
    if users is None:
        return rows
    order = host_generator(seed, Stream.USERS).permutation(len(rows))
    return rows[order[np.unique(users[order], return_index=True)[1]]]


def extract_features(model: Model, dataset: Dataset) -> Dataset | None:
    """Computes a model's frozen features once, so that several jobs can share them.

    Args:
        model: a job's model, such as a ScatterNet or a head on another run's layers.
        dataset: the job's data.

    Returns:
        The data set with features for its inputs, not yet whitened, for `prepare`. It is None if
        the model has no frozen features.

    Example:
        >>> digits = jaxdp.data.load("digits")
        >>> extract_features(jaxdp.models.build("mlp", (8, 8), 10), digits) is None
        True
    """
    if not isinstance(model, OnFeatures):
        return None
    check_size("The data, as features,", 4 * len(dataset.train.labels) * math.prod(model.shape))
    encoder = pretrained_encoder(model)
    if encoder is None:
        return _mapped(model.extractor, model.fixed["features"], dataset)
    splits = [
        Split(_encoded(encoder, model.fixed["features"], inputs), np.asarray(labels))
        for inputs, labels in (dataset.train, dataset.held_out)
    ]
    return dataclasses.replace(dataset, train=splits[0], held_out=splits[1])


def _encoded(encoder: Classifier, weights: Any, inputs: np.ndarray) -> np.ndarray:
    """A text is padded by its own length alone, so no other row changes its features' rounding."""
    compiled, kind = jax.jit(encoder.logits), encoder.module.inputs
    features = np.empty((len(inputs), encoder.module.num_features), np.float32)
    if isinstance(kind, Tokens):
        edges = edges_for(lengths_before(inputs, kind.padding), inputs.shape[1])
    else:
        edges = np.full(len(inputs), 1 + (kind.side // kind.patch) ** 2)
    tokens = _TOKENS_AT_ONCE if jax.default_backend() == "cpu" else 32 * _TOKENS_AT_ONCE
    for edge in np.unique(edges):
        places, size = np.flatnonzero(edges == edge), max(1, tokens // edge)
        for start in range(0, len(places), size):
            own = places[start : start + size]
            rows = inputs[np.resize(own, size)]
            rows = rows[:, :edge] if isinstance(kind, Tokens) else rows
            features[own] = np.asarray(compiled(weights, rows))[: len(own)]
    return features


def with_whitening(
    model: OnFeatures,
    features: Dataset,
    plan: Plan | None,
    seed: Key | None,
    blank: np.ndarray,
    share: float | None,
) -> OnFeatures:
    """The statistics are noised and charged by the plan, if there is one.

    An encoder needs a `blank` input, and spends this `share` of the statistics' budget, or all.
    """
    rows, is_blank = features.train.inputs, features.train.labels < 0
    if is_blank.any():  # as an audit's left-out canaries are
        rows = np.where(is_blank, 0, rows.T).T
    rows = _one_for_each_user(rows, features.users if plan else None, seed)
    rows = rows.reshape(len(rows), *whitening_shape(model.shape))
    whitening: Any
    if pretrained_encoder(model):
        reach = _REACH * np.linalg.norm(jax.jit(model.extractor)(model.fixed["features"], blank))
        noise = plan.take_statistics(share) if plan else Noise(0, np.random.default_rng(0))
        whitening = fit_affine(rows, plan.num_examples if plan else len(rows), float(reach), noise)
    else:
        whitening = plan.whiten(rows) if plan else fit_whitening(rows, 0, np.random.default_rng(0))
    return dataclasses.replace(model, fixed=model.fixed | {"whitening": whitening})


def whiten_rows(model: OnFeatures, features: Dataset) -> Dataset:
    return _mapped(whitened, model.fixed["whitening"], features)


def _mapped(
    function: Callable[[Any, jax.Array], jax.Array], weights: Any, dataset: Dataset
) -> Dataset:
    compiled = jax.jit(function)

    def apply(inputs: np.ndarray) -> np.ndarray:
        shape = jax.eval_shape(compiled, weights, inputs[:1]).shape[1:]
        outputs = np.empty((len(inputs), *shape), np.float32)
        for start in range(0, len(inputs), _ROWS_AT_ONCE):
            rows = inputs[np.arange(start, start + _ROWS_AT_ONCE).clip(max=len(inputs) - 1)]
            outputs[start : start + _ROWS_AT_ONCE] = np.asarray(compiled(weights, rows))[
                : len(inputs) - start
            ]
        return outputs

    train, held_out = (
        Split(apply(inputs), np.asarray(labels))
        for inputs, labels in (dataset.train, dataset.held_out)
    )
    return dataclasses.replace(dataset, train=train, held_out=held_out)
