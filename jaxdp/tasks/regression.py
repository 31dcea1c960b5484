"""Predicts a number."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.tasks.task import Fit, NoisyMeans, NoisyScore, Task

_MOST_SPREADS = 3  # that a label's offset, or an error, counts for under noise
_LEAST_VARIANCE = 1e-12


@dataclasses.dataclass(frozen=True)
class Regression(Task):
    """The loss is the squared error, in units of the labels' spread. The score is R².

    Example:
        >>> float(Regression(scale=(0, 10)).loss(jnp.array([30.0]), jnp.float32(10)))
        2.0
    """

    label_kind = "number"
    blank = math.nan
    metric = "r2"
    metric_name = "R²"
    noise_note = " and each row's error capped"

    scale: tuple[float, float] = (0.0, 1.0)

    def outputs(self, raw: jax.Array) -> jax.Array:
        centre, spread = self.scale
        return centre + spread * raw

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        error = (outputs[0] - jnp.nan_to_num(labels)) / self.scale[1]
        return jnp.where(jnp.isnan(labels), 0, jnp.square(error) / 2)

    def tally(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.stack(
            [jnp.zeros_like(labels), jnp.square(outputs[:, 0] - labels), jnp.ones_like(labels)]
        )

    def score(self, tally: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
        _, squared_error, labelled = tally.sum(axis=1)
        mean_error = float(squared_error / max(labelled, 1))
        return _r_squared(mean_error, float(labels.var(dtype=np.float64))), mean_error

    def noisy_score(
        self, tally: np.ndarray, labels: np.ndarray, num_classes: int, means: NoisyMeans
    ) -> NoisyScore:
        centre, spread = self.scale
        reach = _MOST_SPREADS * spread
        offsets = ((labels - centre) / reach).clip(-1, 1)
        (error, middle, square), stddev = means(tally[1] / reach**2, (offsets + 1) / 2, offsets**2)
        # A variance that is lost in the noise leaves R² unknown, and its margin must say so.
        variance = max(square - (2 * middle - 1) ** 2, stddev, _LEAST_VARIANCE)
        r2 = _r_squared(error, variance)
        return NoisyScore(r2, error * reach**2, stddev / variance * math.hypot(1, 1 - r2))

    def fit(self, outputs: jax.Array, labels: jax.Array) -> Fit:
        error = jnp.abs(outputs[0] - labels)
        # The log of an error is about as normal as a class's log odds.
        return Fit(-jnp.log(error / self.scale[1] + 1e-6), jnp.square(error), outputs[0], 0, 1)

    def wrong_labels(
        self, labels: np.ndarray, num_classes: int, random: np.random.Generator
    ) -> np.ndarray:
        return random.choice(labels, len(labels))

    def predictions(self, outputs: np.ndarray, classes: Sequence[str] | None) -> dict[str, Any]:
        return {"prediction": outputs[:, 0]}

    def show(self, score: float, digits: int) -> str:
        return f"{score:.{digits + 2}f}"

    def figures(
        self, split: str, loss: float, initial_loss: float | None = None
    ) -> dict[str, float]:
        return {f"{split}_rmse": math.sqrt(loss)}

    def summary(self, split: str, how: str, figures: Mapping[str, Any]) -> list[str]:
        line = f"{split} RMSE{how}: {figures[f'{split}_rmse']:.5g}"
        if baseline := figures.get("baseline_rmse"):
            line += f" (a constant has {baseline:.5g})"
        return [line]


def _r_squared(squared_error: float, variance: float) -> float:
    if variance > 0:
        return 1 - squared_error / variance
    return float(squared_error == 0)
