"""Predicts one of a few classes."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxdp.tasks.losses import cross_entropy, label_log_odds, mean_over_labels
from jaxdp.tasks.task import Fit, NoisyMeans, NoisyScore, Task


@dataclasses.dataclass(frozen=True)
class Classification(Task):
    """The outputs are logits, the loss is their cross entropy, and the score is the accuracy.

    Example:
        >>> round(float(Classification().loss(jnp.zeros(2), jnp.int32(1))), 2)
        0.69
    """

    label_kind: ClassVar[Literal["class", "number", "tokens"]] = "class"
    blank = -1
    metric = "accuracy"
    metric_name = "accuracy"

    # A factor for the logits and a shift for the last, which make the probabilities true.
    correction: tuple[float, float] | None = None

    def outputs(self, raw: jax.Array) -> jax.Array:
        if self.correction is None:
            return raw
        scale, shift = self.correction
        return (scale * raw).at[..., -1].add(shift)

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return mean_over_labels(cross_entropy(outputs, labels), labels)

    def tally(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        is_right = outputs.argmax(axis=-1) == labels
        each_label = jnp.stack([is_right, cross_entropy(outputs, labels), labels >= 0])
        return each_label.reshape(3, len(labels), -1).sum(axis=2)

    def score(self, tally: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
        correct, loss, labelled = tally.sum(axis=1)
        # A row whose class the model lacks has no label, and is a wrong answer.
        return float(correct / len(labels)), float(loss / max(labelled, 1))

    def noisy_score(
        self, tally: np.ndarray, labels: np.ndarray, num_classes: int, means: NoisyMeans
    ) -> NoisyScore:
        correct, loss, labelled = tally
        labelled = np.maximum(labelled, 1)
        cap = loss_cap(num_classes)
        (accuracy, loss_share), stddev = means(correct / labelled, loss / labelled / cap)
        return NoisyScore(accuracy, loss_share * cap, stddev)

    def fit(self, outputs: jax.Array, labels: jax.Array) -> Fit:
        counted, predicted = labels >= 0, outputs.argmax(axis=-1)
        count = jnp.maximum(counted.sum(), 1)
        odds = label_log_odds(outputs, jnp.maximum(labels, 0))
        # The training loss rounds to 0 when the model is sure, and ties would weaken an attack.
        loss = jax.nn.softplus(-odds).sum(where=counted) / count
        return Fit(
            odds.sum(where=counted) / count,
            loss,
            predicted,
            (predicted == labels).sum(),
            counted.sum(),
        )

    def wrong_labels(
        self, labels: np.ndarray, num_classes: int, random: np.random.Generator
    ) -> np.ndarray:
        return (labels + random.integers(1, num_classes, labels.shape, np.int32)) % num_classes

    def predictions(self, outputs: np.ndarray, classes: Sequence[str] | None) -> dict[str, Any]:
        probabilities = special.softmax(outputs, axis=-1)
        best = probabilities.argmax(axis=-1).tolist()
        if classes:
            best = [classes[label] for label in best]
        columns = {"prediction": best, "probability": probabilities.max(axis=-1)}
        if self.label_kind == "class":
            for name, column in zip(classes or itertools.count(), probabilities.T, strict=False):
                columns[f"probability_{name}"] = column
        return columns

    def show(self, score: float, digits: int) -> str:
        return f"{score:.{digits}%}"


def loss_cap(num_classes: int) -> float:
    """The most that a row's mean loss counts for under noise."""
    return 2 + 2 * math.log(num_classes)


CLASSIFICATION = Classification()
