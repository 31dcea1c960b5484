"""A flax module with its loss: what the trainer and the studies need of a model."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdp.devices.mesh import shard_parameters
from jaxdp.models.gpt import GPT
from jaxdp.models.layers import widen
from jaxdp.models.llama import Llama
from jaxdp.models.rulers import Rulers
from jaxdp.tasks.classification import CLASSIFICATION, Classification
from jaxdp.tasks.losses import mean_over_labels
from jaxdp.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class Model:
    """A flax module together with the fixed preparation of its inputs. Equal models share compilations."""

    module: nn.Module
    adds_channel: bool = False
    compute_dtype: Any = None  # what the weights and inputs are cast to. Trained weights and logits stay float32.
    rulers: Rulers | None = None  # for a table
    task: Task = CLASSIFICATION

    @property
    def frozen(self) -> tuple[Any, ...]:
        """The weights that are not trained. They are arguments, or `jit` would compile them in."""
        return ()

    def init(self, key: jax.Array, inputs: ArrayLike) -> Any:
        return _init(self.module, key, self._prepare(jnp.asarray(inputs)))

    def logits(self, params: Any, inputs: jax.Array, *frozen: Any) -> jax.Array:
        return self.task.outputs(self._apply(params, inputs, frozen))

    def loss(self, params: Any, example: tuple[jax.Array, jax.Array], *frozen: Any) -> jax.Array:
        """One example's loss: for text, the mean over its own tokens. A negative class or a NaN is a blank."""
        inputs, labels = example
        recomputes = isinstance(self.module, GPT | Llama) and self.module.remat
        if recomputes and type(self.task).loss is Classification.loss:  # the module's own, in slices
            return mean_over_labels(self._apply(params, inputs, frozen, labels=labels), labels)
        return self.task.loss(self.logits(params, inputs, *frozen), labels)

    def variables(self, params: Any, *frozen: Any) -> dict[str, Any]:
        return {"params": params}

    def _apply(self, params: Any, inputs: jax.Array, frozen: tuple[Any, ...], **options: Any) -> jax.Array:
        def cast(x: jax.Array) -> jax.Array:
            return x.astype(self.compute_dtype) if self.compute_dtype and jnp.issubdtype(x.dtype, jnp.floating) else x

        given = jax.tree.map(cast, (self.variables(params, *frozen), self._prepare(inputs)))
        return widen(jnp.asarray(self.module.apply(*given, **options)))

    def _prepare(self, inputs: jax.Array) -> jax.Array:
        if self.rulers:
            return self.rulers(inputs)
        return as_floats(inputs)[..., None] if self.adds_channel else as_floats(inputs)


def as_floats(inputs: jax.Array) -> jax.Array:
    """Pixels from 0 to 1, and anything else as it is."""
    return inputs.astype(jnp.float32) / 255 if inputs.dtype == jnp.uint8 else inputs


@jax.jit(static_argnums=0)
def _init(module: nn.Module, key: jax.Array, inputs: jax.Array) -> Any:
    return shard_parameters(module.init(key, inputs)["params"])
