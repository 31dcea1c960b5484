"""A model's outputs for any number of rows, from few compilations."""

import functools
from typing import Any

import jax
import numpy as np

from jaxdp.models.model import Model

_MOST_ROWS = 256


def outputs_of(model: Model, params: Any, inputs: np.ndarray) -> np.ndarray:
    count = len(inputs)
    # A service gets requests of every length, and each new shape would be compiled.
    size = min(1 << (count - 1).bit_length(), _MOST_ROWS)
    batches = (
        inputs[np.arange(start, start + size).clip(max=count - 1)]
        for start in range(0, count, size)
    )
    outputs = [np.asarray(_logits(model, params, batch, *model.frozen)) for batch in batches]
    return np.concatenate(outputs)[:count]


@functools.partial(jax.jit, static_argnames="model")
def _logits(model: Model, params: Any, inputs: jax.Array, *frozen: Any) -> jax.Array:
    return model.logits(params, inputs, *frozen)
