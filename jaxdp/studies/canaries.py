"""Canaries for a one-run audit.

One that is left out stays as a blank row, so the data's length tells nothing.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdp.data.dataset import Dataset, Split
from jaxdp.models.model import Model
from jaxdp.training.config import Config
from jaxdp.training.gan_model import GAN
from jaxdp.training.job import Wrapper
from jaxdp.training.step import State

_BLANK = -1  # the label that costs nothing; gradient canary i has the label -2 - i
_STRENGTH = 1e3  # of a canary's gradient, in clip norms


@dataclasses.dataclass(frozen=True)
class CanaryWeights(Wrapper):
    """Spare weights add up the mechanism's outputs, as an attacker who sees every update would."""

    count: int

    def model(self, model: Model, config: Config) -> Model:
        spare: dict[str, Any] = {
            "count": self.count,
            "strength": _STRENGTH * (config.flags()["max_norm"] or 1),
        }
        if isinstance(model, GAN):
            return GANWithCanaryWeights(**vars(model), **spare)
        return WithCanaryWeights(model.module, task=model.task, inner=model, **spare)

    def optimizer(self, optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
        parts = {"model": optimizer, "canaries": optax.sgd(1.0)}
        return optax.partition(parts, {name: name for name in parts})

    def weights(self, weights: Any, state: State) -> Any:
        params = state[0]
        return weights | {"canaries": params.get("discriminator", params)["canaries"]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithCanaryWeights(Model):
    """A model with a spare weight for each gradient canary, whose whole gradient falls on that
    weight.
    """

    inner: Model
    count: int
    strength: float

    @property
    def frozen(self) -> tuple[Any, ...]:
        return self.inner.frozen

    @property
    def has_dropout(self) -> bool:
        return self.inner.has_dropout

    def init(self, key: jax.Array, inputs: Any) -> Any:
        return {
            "model": self.inner.init(key, inputs),
            "canaries": jnp.zeros((self.count, 1), jnp.float32),
        }

    def logits(self, params: Any, inputs: jax.Array, *frozen: Any) -> jax.Array:
        return self.inner.logits(params["model"], inputs, *frozen)

    def loss(self, params: Any, example: tuple[jax.Array, jax.Array], *frozen: Any) -> jax.Array:
        inputs, labels = example
        # Any number is a regression's label, so there a canary has none, and its inputs say which
        # it is.
        marks = labels
        if self.task.label_kind == "number":
            marks = jnp.where(jnp.isnan(labels), inputs[0], 0).astype(int)
        return self.inner.loss(params["model"], example, *frozen) - self.strength * _pull(
            params, marks
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GANWithCanaryWeights(GAN):
    """The same, for a discriminator."""

    count: int
    strength: float

    def init(self, key: jax.Array, inputs: Any) -> Any:
        params = super().init(key, inputs)
        return params | {
            "discriminator": {
                "model": params["discriminator"],
                "canaries": jnp.zeros((self.count, 1)),
            }
        }

    def discriminator_loss(self, discriminator: Any, row: tuple[Split, jax.Array]) -> jax.Array:
        (inputs, label), sign = row
        own = super().discriminator_loss(
            discriminator["model"], (Split(inputs, label.clip(0)), sign)
        )
        return own * (label >= 0) - self.strength * _pull(discriminator, label)


def _pull(params: Any, labels: Any) -> jax.Array:
    index = _BLANK - 1 - labels.ravel()[0]
    return jnp.where(index >= 0, params["canaries"][jnp.maximum(index, 0)][0], 0)


def with_gradient_canaries(dataset: Dataset, included: np.ndarray) -> Dataset:
    inputs, labels = (
        np.zeros((len(included), *column.shape[1:]), column.dtype) for column in dataset.train
    )
    labels.T[...] = np.where(included, _BLANK - 1 - np.arange(len(included)), _BLANK)
    if dataset.is_regression:
        inputs[:, 0] = labels
        return _joined(dataset, dataset.train, Split(inputs, np.full_like(labels, np.nan)))
    # -100 is padding too.
    real = Split(dataset.train.inputs, np.maximum(dataset.train.labels, _BLANK))
    return _joined(dataset, real, Split(inputs, labels))


def with_input_canaries(
    dataset: Dataset, included: np.ndarray, random: np.random.Generator
) -> tuple[Dataset, Split]:
    """The data with canaries, and all the canaries: training rows given a wrong label, or for text,
    random tokens.
    """
    real, count = dataset.train, len(included)
    if dataset.is_text:
        tokens = random.integers(
            dataset.num_classes, size=(count, real.inputs.shape[1] + 1), dtype=np.int32
        )
        canaries = Split(tokens[:, :-1], tokens[:, 1:])
    else:
        taken, left = np.split(random.permutation(len(real.labels)), [count])
        wrong = dataset.task.wrong_labels(real.labels[taken], dataset.num_classes, random)
        canaries = Split(real.inputs[taken], wrong)
        real = Split(real.inputs[left], real.labels[left])
    offered = Split(canaries.inputs, np.where(included, canaries.labels.T, dataset.task.blank).T)
    return _joined(dataset, real, offered), canaries


def _joined(dataset: Dataset, real: Split, canaries: Split) -> Dataset:
    train = Split(*map(np.concatenate, zip(real, canaries, strict=True)))
    return Dataset(
        train,
        dataset.held_out,
        dataset.num_classes,
        dataset.held_out_name,
        validation_size=dataset.validation_size,
        table=dataset.table,
        text=dataset.text and dataset.text._replace(truncated=np.zeros(len(train.labels), bool)),
        options=dataset.options,
        classes=dataset.classes,
        task=dataset.task,
    )
