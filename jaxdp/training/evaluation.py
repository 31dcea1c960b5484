"""Accuracy and perplexity on held-out rows."""

import functools
from typing import Any

import jax
import numpy as np

from jaxdp.data.dataset import Split
from jaxdp.models.catalog import Model
from jaxdp.models.losses import cross_entropy
from jaxdp.sampling.batches import open_reader

_MOST_ROWS, _MOST_LOGITS = 256, 2**24


def evaluate(model: Model, params: Any, split: Split, num_classes: int) -> tuple[float, float]:
    """The accuracy and the mean loss, over all labels that are not padding."""
    count = len(split.labels)
    rows = max(1, min(count, _MOST_ROWS, _MOST_LOGITS // (split.labels[0].size * num_classes)))
    read = open_reader(split, count)
    starts = range(0, count, rows)
    totals = [_totals(model, params, *read(np.arange(start, min(start + rows, count)), rows)) for start in starts]
    correct, loss, labels = np.sum(np.array(jax.device_get(totals), np.float64), axis=0)
    return float(correct / max(labels, 1)), float(loss / max(labels, 1))


@functools.partial(jax.jit, static_argnames="model")
def _totals(model: Model, params: Any, batch: Any, mask: jax.Array) -> tuple[jax.Array, ...]:
    logits = model.logits(params, batch.inputs)
    counted = (batch.labels >= 0) & mask.reshape((-1,) + (1,) * (batch.labels.ndim - 1))
    correct = logits.argmax(axis=-1) == batch.labels
    return correct.sum(where=counted), cross_entropy(logits, batch.labels).sum(where=counted), counted.sum()
