"""A model's quality on held-out rows: exact, or with noise."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdp.data.dataset import Dataset, Split
from jaxdp.devices.mesh import replicated
from jaxdp.errors import InputError
from jaxdp.models.model import Model
from jaxdp.sampling.batches import open_reader
from jaxdp.tasks.task import NoisyScore, Task
from jaxdp.transforms.host_noise import add_normals
from jaxdp.transforms.keys import Key, Stream, generator_at, guarded_key

_MOST_ROWS, _MOST_LOGITS = 256, 2**25
_LAST_SHARE = 0.7  # of the metrics' budget


def rows_at_once(split: Split, num_classes: int) -> int:
    """How many rows' logits to hold at a time."""
    return max(1, min(len(split.labels), _MOST_ROWS, _MOST_LOGITS // (split.labels[0].size * num_classes)))


def evaluate(model: Model, params: Any, split: Split, num_classes: int) -> tuple[float, float]:
    """The score and the mean loss, as the model's task measures them."""
    return model.task.score(tally_rows(model, params, split, num_classes), split.labels)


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

    def __call__(self, tally: np.ndarray, task: Task, step: int | None) -> NoisyScore:
        """As `task.score`, with each row's loss capped. A `step` of None is the last."""
        released = False

        def means(*columns: np.ndarray) -> tuple[list[float], float]:
            nonlocal released
            if released:  # it would get the same noise, and spend what no ledger has
                raise InputError(f"{type(task).__name__} asked for noisy means twice. Give it all columns at once.")
            released = True
            return self._means(step, *columns)

        return task.noisy_score(tally, self._labels, self._num_classes, means)

    def _means(self, step: int | None, *columns: np.ndarray) -> tuple[list[float], float]:
        """With about the noise in each."""
        shares = np.nan_to_num(columns, nan=1).clip(0, 1)
        # A share and its complement count a unit once, and together have a norm of at most 1.
        sums = [(np.bincount(self._units, x) / np.bincount(self._units)).sum() for x in (1 - shares[0], *shares)]
        stddev = self._noise_multiplier * math.sqrt(len(columns) / (_LAST_SHARE if step is None else self.early_share))
        noisy = add_normals(np.array(sums), stddev, generator_at(self._key, 0 if step is None else step + 1)).clip(0)
        count = max(noisy[:2].sum(), stddev)
        return (noisy[1:] / count).clip(0, 1).astype(np.float32).tolist(), float(stddev / count)


def tally_rows(model: Model, params: Any, split: Split, num_classes: int) -> np.ndarray:
    """For each row: its right answers, its total loss, and its labels that are not padding."""
    count, rows = len(split.labels), rows_at_once(split, num_classes)
    read = open_reader(split, count)

    def parts() -> Iterator[np.ndarray]:
        for start in range(0, count, rows):
            batch, _ = read(np.arange(start, min(start + rows, count)), rows)
            yield np.asarray(_tally_batch(model, params, batch, *model.frozen), np.float64)[:, :rows]

    return np.concatenate(list(parts()), axis=1)[:, :count]


@functools.partial(jax.jit, static_argnames="model")
def _tally_batch(model: Model, params: Any, batch: Any, *frozen: Any) -> jax.Array:
    return replicated(model.task.tally(model.logits(params, batch.inputs, *frozen), batch.labels))
