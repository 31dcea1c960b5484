"""The models that `--model` names, fitted to the shape of the data."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdp.errors import InputError
from jaxdp.models.classifiers import CNN, MLP, DeepCNN, Linear, ResNet
from jaxdp.models.gpt import GPT
from jaxdp.models.losses import cross_entropy

# Each image model, with the shortest side that it accepts.
IMAGE_MODELS = {"cnn": (CNN, 16), "deep_cnn": (DeepCNN, 8), "resnet": (ResNet, 2)}
NAMES = ("linear", "mlp", *IMAGE_MODELS, "gpt")


@dataclasses.dataclass(frozen=True)
class Model:
    """A flax module together with the fixed preparation of its inputs."""

    module: nn.Module
    adds_channel: bool = False

    def init(self, key: jax.Array, inputs: jax.Array) -> Any:
        return self.module.init(key, self._prepare(inputs))["params"]

    def logits(self, params: Any, inputs: jax.Array) -> jax.Array:
        return jnp.asarray(self.module.apply({"params": params}, self._prepare(inputs)))

    def loss(self, params: Any, example: tuple[jax.Array, jax.Array]) -> jax.Array:
        """One example's loss: for text, the mean over its own tokens."""
        inputs, labels = example
        losses = cross_entropy(self.logits(params, inputs), labels)
        return losses.sum() / jnp.maximum((labels >= 0).sum(dtype=losses.dtype), 1)

    def _prepare(self, inputs: jax.Array) -> jax.Array:
        inputs = inputs.astype(jnp.float32) / 255 if inputs.dtype == jnp.uint8 else inputs
        return inputs[..., None] if self.adds_channel else inputs


def build(name: str, shape: tuple[int, ...], num_classes: int, is_text: bool) -> Model:
    """The named model, for examples of `shape`."""
    if name not in NAMES:
        raise InputError(f"model={name} is unknown. Use one of: {', '.join(NAMES)}.")
    if is_text and name != "gpt":
        raise InputError(f"model={name} needs one label per row, and this data has one per token. Use model=gpt.")
    if name == "gpt":
        if not is_text:
            raise InputError("model=gpt needs rows of tokens, with the next tokens as labels. Use model=mlp.")
        return Model(GPT(num_classes, shape[0]))
    if name not in IMAGE_MODELS:
        return Model((Linear if name == "linear" else MLP)(num_classes, len(shape)))
    module, side = IMAGE_MODELS[name]
    if len(shape) not in (2, 3) or min(shape[:2]) < side:
        raise InputError(
            f"model={name} needs images of at least {side}×{side}, as (height, width[, channels]), "
            f"and these examples have shape {shape}. Use model=mlp."
        )
    return Model(module(num_classes), adds_channel=len(shape) == 2)
