"""A flax module with its loss: what the trainer and the studies need of a model."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdp.devices.mesh import shard_parameters
from jaxdp.models.bins import Bins
from jaxdp.models.gpt import GPT
from jaxdp.models.layers import widen
from jaxdp.models.llama import Llama
from jaxdp.tasks.classification import CLASSIFICATION, Classification
from jaxdp.tasks.losses import mean_over_labels
from jaxdp.tasks.task import Task


class DropoutKey(NamedTuple):
    """As a last argument of `loss` or `logits`, it turns the model's dropout on.

    Example:
        >>> model = Model(jaxdp.models.GPT(5, 4, width=8, layers=1, dropout=0.5))
        >>> tokens = jnp.arange(4)
        >>> params, key = model.init(jax.random.key(0), tokens), DropoutKey(jax.random.key(1))
        >>> bool((model.logits(params, tokens, key) == model.logits(params, tokens)).all())
        False
    """

    key: jax.Array


@dataclasses.dataclass(frozen=True)
class Model:
    """A flax module together with the fixed preparation of its inputs.

    Equal models share compilations.

    Attributes:
        module: maps inputs to logits.
        adds_channel: whether grey images get an axis of channels first.
        compute_dtype: what the weights and inputs are cast to. Trained weights and logits stay
            float32.
        bins: for a table, turns its columns into features.
        task: owns the loss and the metrics.

    Example:
        >>> model = Model(jaxdp.models.MLP(num_classes=3))
        >>> params = model.init(jax.random.key(0), np.zeros((1, 5), np.float32))
        >>> round(float(model.loss(params, (jnp.zeros(5), jnp.int32(2)))), 2)
        1.1
    """

    module: nn.Module
    adds_channel: bool = False
    compute_dtype: Any = None
    bins: Bins | None = None
    task: Task = CLASSIFICATION

    @property
    def frozen(self) -> tuple[Any, ...]:
        """The weights that are not trained. They are arguments, or `jit` would compile them in."""
        return ()

    @property
    def has_dropout(self) -> bool:
        """Whether a `DropoutKey` changes its outputs."""
        return bool(getattr(self.module, "dropout", 0))

    def init(self, key: jax.Array, inputs: ArrayLike) -> Any:
        """Returns new weights, for a batch like `inputs`."""
        return _init(self.module, key, self._prepare(jnp.asarray(inputs)))

    def logits(self, params: Any, inputs: jax.Array, *frozen: Any) -> jax.Array:
        """Returns the outputs for one input or a batch. Pass `*model.frozen` last."""
        return self.task.outputs(self._apply(params, inputs, frozen))

    def loss(self, params: Any, example: tuple[jax.Array, jax.Array], *frozen: Any) -> jax.Array:
        """One example's loss: for text, the mean over its own tokens.

        A negative class or a NaN is a blank.
        """
        inputs, labels = example
        recomputes = isinstance(self.module, GPT | Llama) and self.module.remat
        # The module's own, in slices.
        if recomputes and type(self.task).loss is Classification.loss:
            return mean_over_labels(self._apply(params, inputs, frozen, labels=labels), labels)
        return self.task.loss(self.logits(params, inputs, *frozen), labels)

    def variables(self, params: Any, *frozen: Any) -> dict[str, Any]:
        """Returns the flax variables that the module's `apply` takes."""
        return {"params": params}

    def _apply(
        self, params: Any, inputs: jax.Array, frozen: tuple[Any, ...], **options: Any
    ) -> jax.Array:
        def cast(x: jax.Array) -> jax.Array:
            return (
                x.astype(self.compute_dtype)
                if self.compute_dtype and jnp.issubdtype(x.dtype, jnp.floating)
                else x
            )

        if frozen and isinstance(frozen[-1], DropoutKey):
            frozen, options = frozen[:-1], options | {"rngs": {"dropout": frozen[-1].key}}
        given = jax.tree.map(cast, (self.variables(params, *frozen), self._prepare(inputs)))
        return widen(jnp.asarray(self.module.apply(*given, **options)))

    def _prepare(self, inputs: jax.Array) -> jax.Array:
        if self.bins:
            return self.bins(inputs)
        return as_floats(inputs)[..., None] if self.adds_channel else as_floats(inputs)


def as_floats(inputs: jax.Array) -> jax.Array:
    """Pixels from 0 to 1, and anything else as it is."""
    return inputs.astype(jnp.float32) / 255 if inputs.dtype == jnp.uint8 else inputs


@jax.jit(static_argnums=0)
def _init(module: nn.Module, key: jax.Array, inputs: jax.Array) -> Any:
    return shard_parameters(module.init(key, inputs)["params"])
