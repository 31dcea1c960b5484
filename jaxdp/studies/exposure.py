"""The study behind `jaxdp score` and `jaxdp defend`: train, score, perhaps defend, and attack."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdp import attacks
from jaxdp.attacks.metrics import ROC
from jaxdp.data.dataset import Dataset, Split
from jaxdp.disclosure.tracking import TrackedGNQ, tracked_gnq
from jaxdp.errors import InputError
from jaxdp.models.model import Model
from jaxdp.studies.arguments import seeded
from jaxdp.studies.defence import check_defence
from jaxdp.studies.fit import FitOf
from jaxdp.studies.learners import build_learner
from jaxdp.studies.scorer import Scorer
from jaxdp.studies.settings import Defence, Scoring
from jaxdp.studies.shadows import Shadows, check_num_shadows, run_shadows
from jaxdp.tasks.task import Fit
from jaxdp.training.assembly import build_model, with_scale
from jaxdp.training.evaluation import rows_at_once
from jaxdp.training.learner import Report, Trained, measure
from jaxdp.training.settings import Settings

AWARE = "LiRA, aware of the defence"


class Scored(NamedTuple):
    """A trained model, its training rows' scores, and its fit to both splits."""

    params: Any
    scores: np.ndarray
    tracked: TrackedGNQ
    train: Fit
    held_out: Fit
    accuracy: float  # on the held-out rows; for a regression, R²


class Attack(NamedTuple):
    name: str
    model: str  # "before" or "after" the defence
    members: str  # "all", "kept" or "dropped"
    num_members: int
    roc: ROC


@dataclasses.dataclass(frozen=True)
class Exposure:
    """All of it is computed from the training data without noise."""

    settings: Settings
    model: Model
    scoring: Scoring
    defence: Defence | None
    before: Scored
    after: Scored | None
    dropped_in: np.ndarray
    attacks: list[Attack]
    num_non_members: int

    @property
    def final(self) -> Scored:
        return self.after or self.before


class Study:
    """A study whose settings have all been checked. `run` carries it out, in `num_runs` training runs."""

    def __init__(
        self, settings: Settings, dataset: Dataset, scoring: Scoring, defence: Defence | None, seed: int | None = None
    ) -> None:
        self._size, self._scoring, self._defence = len(dataset.train.labels), scoring, defence
        self._settings, self._random = settings.resolve(self._size, dataset.is_text, bool(dataset.table)), seeded(seed)
        if defence:
            check_defence(self._size, defence.fraction, defence.rounds)
            if defence.num_shadows:
                check_num_shadows(defence.num_shadows, 4)
            if defence.balance_classes and dataset.task.label_kind != "class":
                raise InputError("balance_classes=True needs one class per row, and this data has none. Drop the flag.")
        self.num_runs = (1 + defence.num_shadows) * (1 + defence.rounds) if defence else 1
        model = with_scale(build_model(self._settings, dataset), dataset)
        self._rows = rows_at_once(dataset.train, dataset.num_classes)
        self._pool = Split(*map(np.concatenate, zip(dataset.train, dataset.held_out, strict=True)))
        learner = build_learner(model, self._settings, self._pool, self._size)
        self._scorer, self._fit_of = Scorer(learner, scoring), FitOf(model)
        # The attacker must tell some training rows from as many held-out ones, and knows the other training rows.
        self._members = np.arange(len(self._pool.labels)) < self._size
        self._questioned = np.zeros_like(self._members)
        for side in (self._members, ~self._members):
            count = min(self._size, len(dataset.held_out.labels))
            self._questioned[self._random.choice(np.flatnonzero(side), count, replace=False)] = True

    def run(self, report: Report = lambda _: None) -> Exposure:
        defence, dropped_in = self._defence, np.zeros(len(self._members), int)
        after, plain, aware = None, None, None
        if defence is None:
            before = self._examine(self._scorer.tracking.train(self._members, self._random, report=report))
        else:
            found = self._scorer.defend(self._members, self._pool.labels, defence, self._random, report, True)
            before, after, dropped_in = self._examine(found.undefended), self._examine(found.model), found.dropped_in
            if defence.num_shadows:
                plain, aware = self._train_shadows(defence, report)
        dropped = dropped_in[self._questioned] > 0
        results = self._attack("before", before, dropped, plain, None)
        results += self._attack("after", after, dropped, plain, aware) if after else []
        non_members = int((self._questioned & ~self._members).sum())
        study = self._settings, self._fit_of.model, self._scoring, defence
        return Exposure(*study, before, after, dropped_in[: self._size], results, non_members)

    def _fit(self, params: Any, rows: Any) -> Fit:
        fit = measure(self._fit_of, params, rows, *self._fit_of.model.frozen, rows=self._rows)
        if not (np.isfinite(fit.loss).all() and np.isfinite(fit.log_odds).all()):
            rate = self._settings.learning_rate
            raise InputError(f"The model diverged. Lower learning_rate={rate}, or scale the inputs.")
        return fit

    @functools.cached_property
    def _untuned(self) -> Fit:
        rows = jax.device_put(Split(*(column[self._questioned] for column in self._pool)))
        return self._fit(self._scorer.plain.init(jax.random.key(0)), rows)

    def _examine(self, trained: Trained) -> Scored:
        fit, size = self._fit(trained.params, self._scorer.plain.pool), self._size
        tracked = jax.tree.map(lambda x: np.asarray(x)[:size] if x.ndim else x, tracked_gnq(trained.opt_state))
        train, held_out = Fit(*(column[:size] for column in fit)), Fit(*(column[size:] for column in fit))
        tally = np.array([held_out.correct, held_out.loss * held_out.labelled, held_out.labelled], np.float64)
        accuracy, _ = self._fit_of.model.task.score(tally, self._pool.labels[size:])
        return Scored(trained.params, self._scorer.scores(trained)[:size], tracked, train, held_out, accuracy)

    def _train_shadows(self, defence: Defence, report: Report) -> tuple[Shadows, Shadows]:
        """Shadows that apply the defence. Their first runs are the shadows of an attacker who does not know of it."""
        rows = jax.device_put(Split(*(column[self._questioned] for column in self._pool)))

        def observe(members: np.ndarray, random: np.random.Generator, report: Report) -> np.ndarray:
            found = self._scorer.defend(members, self._pool.labels, defence, random, report)
            return np.array([self._fit(run.params, rows).log_odds for run in (found.undefended, found.model)])

        known = self._members & ~self._questioned
        both, members = run_shadows(observe, self._questioned, known, defence.num_shadows, self._random, report)
        return Shadows(both[:, 0], members), Shadows(both[:, 1], members)

    def _attack(
        self, stage: str, target: Scored, dropped: np.ndarray, plain: Shadows | None, aware: Shadows | None
    ) -> list[Attack]:
        fit = Fit(
            *(np.concatenate(sides)[self._questioned] for sides in zip(target.train, target.held_out, strict=True))
        )
        scores = {"Loss threshold": attacks.loss_threshold(fit.loss)}
        if self._settings.spec.is_pretrained:
            scores["Loss against the untuned model"] = attacks.loss_against_reference(fit.loss, self._untuned.loss)
        if plain:
            scores |= {"LiRA": attacks.lira(fit.log_odds, *plain), "RMIA": attacks.rmia(fit.log_odds, *plain)}
        if aware:
            scores[AWARE] = attacks.lira(fit.log_odds, *aware)
        inside = self._members[self._questioned]
        groups = {"all": inside} | ({"kept": inside & ~dropped, "dropped": dropped} if self._defence else {})
        return [
            Attack(name, stage, group, int(rows.sum()), attacks.roc(values[rows], values[~inside]))
            for group, rows in groups.items()
            if rows.any()
            for name, values in scores.items()
        ]
