"""A model's quality on held-out rows: exact, or with noise."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.data.dataset import Split
from jaxdp.devices.mesh import replicated
from jaxdp.models.losses import cross_entropy
from jaxdp.models.model import Model
from jaxdp.plan.statistics import Noise
from jaxdp.sampling.batches import open_reader

_MOST_ROWS, _MOST_LOGITS = 256, 2**25
_MOST_SPREADS = 3  # of a label, or of an error, under noise


def rows_at_once(split: Split, num_classes: int) -> int:
    """How many rows' logits to hold at a time."""
    return max(1, min(len(split.labels), _MOST_ROWS, _MOST_LOGITS // (split.labels[0].size * num_classes)))


def evaluate(model: Model, params: Any, split: Split, num_classes: int) -> tuple[float, float]:
    """The accuracy and the mean loss, over all labels that are not padding. For a regression, R² and the MSE."""
    correct, loss, labels = _fit_of_rows(model, params, split, num_classes).sum(axis=1)
    mean_loss = float(loss / max(labels, 1))
    if split.labels.dtype.kind == "f":
        return r_squared(mean_loss, float(split.labels.var(dtype=np.float64))), mean_loss
    return float(correct / max(labels, 1)), mean_loss


def r_squared(squared_error: float, variance: float) -> float:
    return 1 - squared_error / variance if variance > 0 else float(squared_error == 0)


class NoisyEvaluation:
    """`evaluate` for a run's first and last models. All its figures together are one Gaussian mechanism.

    Each is a sum, to which a row adds at most 1, over the public number of rows. The noise is drawn
    beforehand, so a resumed run draws the same.
    """

    def __init__(self, noise: Noise, scale: tuple[float, float] | None) -> None:
        sums = 3 if scale else 2
        self._noise, self._scale = noise.draw((2, sums), 2 * sums), scale

    def __call__(self, is_last: bool, model: Model, params: Any, split: Split, num_classes: int) -> tuple[float, float]:
        correct, loss, labels = _fit_of_rows(model, params, split, num_classes)

        def means(*columns: np.ndarray) -> list[float]:
            sums = np.nan_to_num(columns, nan=1).clip(0, 1).sum(axis=1) + self._noise[int(is_last)]
            return (sums / len(labels)).clip(0, 1).astype(np.float32).tolist()  # rounding hides the noise's last bits

        if self._scale is None:
            most, labels = 2 + 2 * math.log(num_classes), np.maximum(labels, 1)
            accuracy, share = means(correct / labels, loss / labels / most)
            return accuracy, share * most
        reach = _MOST_SPREADS * self._scale[1]
        offsets = ((split.labels - self._scale[0]) / reach).clip(-1, 1)
        error, middle, square = means(loss / reach**2, (offsets + 1) / 2, offsets**2)
        return r_squared(error, square - (2 * middle - 1) ** 2), error * reach**2


def _fit_of_rows(model: Model, params: Any, split: Split, num_classes: int) -> np.ndarray:
    """For each row: its right answers, its total loss, and its labels that are not padding."""
    count, rows = len(split.labels), rows_at_once(split, num_classes)
    read = open_reader(split, count)

    def parts() -> Iterator[np.ndarray]:
        for start in range(0, count, rows):
            batch, _ = read(np.arange(start, min(start + rows, count)), rows)
            yield np.asarray(_fit_of_batch(model, params, batch, *model.frozen), np.float64)[:, :rows]

    return np.concatenate(list(parts()), axis=1)[:, :count]


@functools.partial(jax.jit, static_argnames="model")
def _fit_of_batch(model: Model, params: Any, batch: Any, *frozen: Any) -> jax.Array:
    logits, labels = model.logits(params, batch.inputs, *frozen), batch.labels
    if jnp.issubdtype(labels.dtype, jnp.floating):
        found = jnp.stack([jnp.zeros_like(labels), jnp.square(logits[:, 0] - labels), jnp.ones_like(labels)])
    else:
        found = jnp.stack([logits.argmax(axis=-1) == labels, cross_entropy(logits, labels), labels >= 0])
    return replicated(found.reshape(3, len(labels), -1).sum(axis=2))
