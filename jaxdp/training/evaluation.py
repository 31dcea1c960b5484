"""A model's quality on held-out rows: exact, or with noise."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.data.dataset import Dataset, Split
from jaxdp.devices.mesh import replicated
from jaxdp.models.losses import cross_entropy
from jaxdp.models.model import Model
from jaxdp.sampling.batches import open_reader
from jaxdp.transforms.host_noise import add_normals
from jaxdp.transforms.keys import Key, Stream, generator_at, guarded_key

_MOST_ROWS, _MOST_LOGITS = 256, 2**25
_MOST_SPREADS = 3  # of a label, or of an error, under noise
_LAST_SHARE = 0.7  # of the metrics' budget


def rows_at_once(split: Split, num_classes: int) -> int:
    """How many rows' logits to hold at a time."""
    return max(1, min(len(split.labels), _MOST_ROWS, _MOST_LOGITS // (split.labels[0].size * num_classes)))


def evaluate(model: Model, params: Any, split: Split, num_classes: int) -> tuple[float, float]:
    """The accuracy and the mean loss, over all labels that are not padding. For a regression, R² and the MSE."""
    return exact_metrics(fit_of_rows(model, params, split, num_classes), split.labels)


def exact_metrics(fit: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    correct, loss, labelled = fit.sum(axis=1)
    mean_loss = float(loss / max(labelled, 1))
    if labels.dtype.kind == "f":
        return r_squared(mean_loss, float(labels.var(dtype=np.float64))), mean_loss
    # A row whose class the model lacks is a wrong answer.
    return float(correct / max(labelled if labels.ndim == 2 else len(labels), 1)), mean_loss


def r_squared(squared_error: float, variance: float) -> float:
    return 1 - squared_error / variance if variance > 0 else float(squared_error == 0)


class NoisyMetrics(NamedTuple):
    accuracy: float
    loss: float
    stddev: float  # about that of the noise in `accuracy`


class NoisyEvaluation:
    """The metrics of a run's last model, and of up to `early` before it, as one Gaussian mechanism.

    Each is a mean over the held-out rows, or over their users, who then count alike. The number of those is noisy
    too. A step's noise depends on the key and the step alone, so a resumed run draws the same.
    """

    def __init__(self, noise_multiplier: float, early: int, key: Key | None, dataset: Dataset) -> None:
        self._noise_multiplier, self._key = noise_multiplier, guarded_key(key, Stream.EVALUATION).tolist()
        self.early_share = (1 - _LAST_SHARE) / early
        self._labels, self._num_classes = np.asarray(dataset.held_out.labels), dataset.num_classes
        users = dataset.held_out_users
        self._units = np.arange(len(self._labels)) if users is None else np.unique(users, return_inverse=True)[1]

    def __call__(self, fit: np.ndarray, scale: tuple[float, float] | None, step: int | None) -> NoisyMetrics:
        """As `exact_metrics`, with each row's loss capped. A `step` of None is the last."""
        correct, loss, labelled = fit
        if scale is None:
            most, labelled = 2 + 2 * math.log(self._num_classes), np.maximum(labelled, 1)
            (accuracy, share), stddev = self._means(step, correct / labelled, loss / labelled / most)
            return NoisyMetrics(accuracy, share * most, stddev)
        reach = _MOST_SPREADS * scale[1]
        offsets = ((self._labels - scale[0]) / reach).clip(-1, 1)
        (error, middle, square), stddev = self._means(step, loss / reach**2, (offsets + 1) / 2, offsets**2)
        # Noise can take the labels' variance to 0, and the scale says that it is not far below this.
        variance = max(square - (2 * middle - 1) ** 2, (2 * _MOST_SPREADS) ** -2)
        r2 = r_squared(error, variance)
        return NoisyMetrics(r2, error * reach**2, stddev / variance * math.hypot(1, 1 - r2))

    def _means(self, step: int | None, *columns: np.ndarray) -> tuple[list[float], float]:
        """With about the noise in each."""
        shares = np.nan_to_num(columns, nan=1).clip(0, 1)
        # A share and its complement count a unit once, and together have a norm of at most 1.
        sums = [(np.bincount(self._units, x) / np.bincount(self._units)).sum() for x in (1 - shares[0], *shares)]
        stddev = self._noise_multiplier * math.sqrt(len(columns) / (_LAST_SHARE if step is None else self.early_share))
        noisy = add_normals(np.array(sums), stddev, generator_at(self._key, 0 if step is None else step + 1)).clip(0)
        count = max(noisy[:2].sum(), stddev)
        return (noisy[1:] / count).clip(0, 1).astype(np.float32).tolist(), float(stddev / count)


def fit_of_rows(model: Model, params: Any, split: Split, num_classes: int) -> np.ndarray:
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
