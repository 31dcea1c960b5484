"""What every task provides."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

# Takes columns of shares from 0 to 1, with an entry for each held-out row. Returns their noisy
# means, and about the standard deviation of each one's noise.
NoisyMeans: TypeAlias = Callable[..., tuple[list[float], float]]


class Fit(NamedTuple):
    """How a model fits one example, which is what membership attacks read."""

    log_odds: Any  # of the true label, or another confidence that is about normal
    loss: Any
    predicted: Any
    correct: Any  # the number of its labels that the model gets right
    labelled: Any  # the number of its labels that are not padding


class NoisyScore(NamedTuple):
    score: float
    loss: float
    stddev: float  # about that of the noise in `score`


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """A kind of prediction. Methods that take JAX arrays are pure, and run under `jit`.

    Attributes:
        scale: the centre and the spread of numeric labels, once they are known.
        label_kind: what each row's label is: a "class", a "number", or "tokens".
        blank: the label that costs nothing. Padding and left-out canaries have it.
        metric: the score's key in result.json, after the split's name. Higher is better.
        metric_name: the score's name in prose.
        noise_note: what a reader of the noisy score must know of it, beside the noise.
    """

    label_kind: ClassVar[Literal["class", "number", "tokens"]]
    blank: ClassVar[float]
    metric: ClassVar[str]
    metric_name: ClassVar[str]
    noise_note: ClassVar[str] = ""

    scale: tuple[float, float] | None = None

    def outputs(self, raw: jax.Array) -> jax.Array:
        """Turns what the network gives into the outputs that the other methods take."""
        return raw

    @abc.abstractmethod
    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns one example's training loss, a scalar. It is 0 for a `blank`."""

    @abc.abstractmethod
    def tally(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns a batch's right answers, losses and numbers of labels, as (3, rows)."""

    @abc.abstractmethod
    def score(self, tally: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
        """Returns the exact score and mean loss of all the held-out rows, from their `tally`."""

    @abc.abstractmethod
    def noisy_score(
        self, tally: np.ndarray, labels: np.ndarray, num_classes: int, means: NoisyMeans
    ) -> NoisyScore:
        """Returns `score` for publishing.

        It must read the rows only through one call of `means`.
        """

    @abc.abstractmethod
    def fit(self, outputs: jax.Array, labels: jax.Array) -> Fit:
        """Returns how well the outputs fit one example."""

    @abc.abstractmethod
    def wrong_labels(
        self, labels: np.ndarray, num_classes: int, random: np.random.Generator
    ) -> np.ndarray:
        """Returns other labels for the same rows, which turn them into an audit's canaries."""

    @abc.abstractmethod
    def predictions(self, outputs: np.ndarray, classes: Sequence[str] | None) -> dict[str, Any]:
        """Returns the columns that `jaxdp predict` writes, with the prediction itself first."""

    @abc.abstractmethod
    def show(self, score: float, digits: int) -> str:
        """Writes a score for a reader, with `digits` decimals of a percentage."""

    def figures(
        self, split: str, loss: float, initial_loss: float | None = None
    ) -> dict[str, float]:
        """Returns result.json's other figures, from the mean loss after and before training."""
        return {}

    def summary(self, split: str, how: str, figures: Mapping[str, Any]) -> list[str]:
        """Returns a line for each of the `figures`. `how` says how they were measured."""
        return []
