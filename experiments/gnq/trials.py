"""The set-up and the flags that the GNQ experiments share.

A pool of training images is drawn once, and so are the attacker's shadow models. Each seed then
draws a new half of the pool as members, and trains a target model on them.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from scipy import stats

import jaxdp
from jaxdp import attacks
from jaxdp.data.dataset import Split
from jaxdp.data.load import load
from jaxdp.models import catalog
from jaxdp.models.classifiers import MLP
from jaxdp.models.model import Model
from jaxdp.studies.fit import Fit, FitOf
from jaxdp.studies.learners import build_learner
from jaxdp.studies.scorer import Scorer
from jaxdp.studies.settings import Scoring
from jaxdp.studies.shadows import Shadows, run_shadows
from jaxdp.training.learner import Learner, Trained, measure
from jaxdp.training.settings import Settings


class Size(NamedTuple):
    pool: int
    batch_size: int
    epochs: int
    shadows: int
    seeds: int


SIZES = {"smoke": Size(200, 10, 4, 12, 2), "cpu": Size(4000, 100, 60, 64, 5), "paper": Size(50_000, 100, 60, 256, 5)}


class Trial:
    """One model and way of training, on one pool. `skew` is the first class's frequency over the last's."""

    def __init__(self, source: str, model: str, size: Size, *, skew: float = 1, widths: Sequence[int] = (256,)) -> None:
        dataset, self.size, self.name = load(source), size, Path(source).name
        inputs, labels = dataset.train
        if len(labels) < 1.1 * size.pool:
            raise jaxdp.InputError(f"{source} is too small for a pool of {size.pool:,}. Give a larger --data.")
        chances = skew ** (-labels / (dataset.num_classes - 1))
        rows = np.random.default_rng(0).choice(len(labels), size.pool, replace=False, p=chances / chances.sum())
        spare = np.delete(np.arange(len(labels)), rows)[:5000]
        scale = np.float32(255 if inputs.dtype == np.uint8 else 1)
        self.pool, self.validation = (Split(inputs[part] / scale, labels[part]) for part in (rows, spare))
        self.test = Split(dataset.held_out.inputs / scale, dataset.held_out.labels)
        self.model = catalog.build(model, inputs.shape[1:], dataset.num_classes)
        if model == "mlp":
            self.model = Model(MLP(dataset.num_classes, inputs.ndim - 1, tuple(widths)))
        self.learner = self.learner_for(
            mechanism="none", batch_size=size.batch_size, epochs=size.epochs, learning_rate=0.05
        )

    def learner_for(self, **settings: Any) -> Learner:
        """SGD with momentum 0.9, cooled down over the last fifth of the run."""
        members = self.size.pool // 2
        resolved = Settings(model="mlp", optimizer="sgd", **settings).resolve(members, False)
        return build_learner(self.model, resolved, self.pool, members)

    def seeds(self) -> Iterator[tuple[np.ndarray, np.random.Generator]]:
        """Each seed's members, and the generator for the rest of its work."""
        for seed in range(self.size.seeds):
            random = np.random.default_rng([1, seed])
            yield random.permutation(self.size.pool) % 2 == 0, random

    def fit(self, trained: Trained, rows: Split | None = None) -> Fit:
        return measure(FitOf(self.model), trained.params, self.learner.pool if rows is None else jax.device_put(rows))

    def shadows(self, count: int, learner: Learner | None = None) -> Shadows:
        train = (learner or self.learner).train
        return self.observe_shadows(count, lambda members, random: self.fit(train(members, random)).log_odds)

    def observe_shadows(self, count: int, observe: Callable[[np.ndarray, np.random.Generator], Any]) -> Shadows:
        everyone, random = np.ones(self.size.pool, bool), np.random.default_rng(2)
        return run_shadows(lambda rows, random, _: observe(rows, random), everyone, ~everyone, count, random)

    def rival_scores(self, trained: Trained) -> dict[str, np.ndarray]:
        norms = measure(GradientNorm(self.model), trained.params, self.learner.pool)
        return {"final loss": self.fit(trained).loss, "gradient norm": norms}

    def scorer(self) -> Scorer:
        return Scorer(self.learner, Scoring())

    def drop(
        self,
        members: np.ndarray,
        scores: np.ndarray,
        random: np.random.Generator,
        fraction: float,
        balance: bool = False,
    ) -> tuple[Trained, np.ndarray]:
        """The defence in one round, from scores at hand: the new model, and the pool's kept rows."""
        labels = self.pool.labels[members] if balance else None
        found = jaxdp.defend(lambda _: (None, scores[members]), int(members.sum()), fraction=fraction, labels=labels)
        kept = members.copy()
        kept[members] = found.kept
        return self.learner.train(kept, random), kept


@dataclasses.dataclass(frozen=True)
class GradientNorm:
    model: Model

    def __call__(self, params: Any, example: Any) -> jax.Array:
        # Through the log odds, since the loss's own gradient loses its digits when the model is sure.
        odds, gradient = jax.value_and_grad(lambda p: FitOf(self.model)(p, example).log_odds)(params)
        return jax.nn.sigmoid(-odds) * optax.tree.norm(gradient)


def spearman(first: Any, second: Any) -> float:
    return float(stats.spearmanr(first, second).statistic)


def attack_columns(suffix: str, scores: np.ndarray, inside: np.ndarray, outside: np.ndarray) -> dict[str, float]:
    found = attacks.roc(scores[inside], scores[outside])
    rates = {f"tpr_{100 * fpr:g}%_{suffix}": found.tpr_at(fpr).value for fpr in (0.01, 0.001)}
    return {f"auc_{suffix}": found.auc.value} | rates
