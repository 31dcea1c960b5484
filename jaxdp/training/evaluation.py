"""Accuracy and perplexity on held-out rows."""

import functools
from typing import Any

import jax
import numpy as np

from jaxdp.data.dataset import Split
from jaxdp.models.losses import cross_entropy
from jaxdp.models.model import Model
from jaxdp.sampling.batches import open_reader

_MOST_ROWS, _MOST_LOGITS = 256, 2**25


def rows_at_once(split: Split, num_classes: int) -> int:
    """How many rows' logits to hold at a time."""
    return max(1, min(len(split.labels), _MOST_ROWS, _MOST_LOGITS // (split.labels[0].size * num_classes)))


def evaluate(model: Model, params: Any, split: Split, num_classes: int) -> tuple[float, float]:
    """The accuracy and the mean loss, over all labels that are not padding."""
    count, rows = len(split.labels), rows_at_once(split, num_classes)
    read = open_reader(split, count)
    batches = (read(np.arange(start, min(start + rows, count)), rows) for start in range(0, count, rows))
    totals = [jax.device_get(_totals(model, params, *batch, *model.frozen)) for batch in batches]
    correct, loss, labels = np.sum(np.array(totals, np.float64), axis=0)
    return float(correct / max(labels, 1)), float(loss / max(labels, 1))


@functools.partial(jax.jit, static_argnames="model")
def _totals(model: Model, params: Any, batch: Any, mask: jax.Array, *frozen: Any) -> tuple[jax.Array, ...]:
    logits = model.logits(params, batch.inputs, *frozen)
    counted = (batch.labels >= 0) & mask.reshape((-1,) + (1,) * (batch.labels.ndim - 1))
    correct = logits.argmax(axis=-1) == batch.labels
    return correct.sum(where=counted), cross_entropy(logits, batch.labels).sum(where=counted), counted.sum()
