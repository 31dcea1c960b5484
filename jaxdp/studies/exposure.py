"""The study behind `jaxdp score` and `jaxdp defend`: train, score, perhaps defend, and attack."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxdp import attacks
from jaxdp.attacks.metrics import ROC
from jaxdp.data.dataset import Dataset, Split
from jaxdp.disclosure.tracking import TrackedGNQ, track_gnq, tracked_gnq
from jaxdp.disclosure.uniqueness import check_batch_size
from jaxdp.errors import InputError
from jaxdp.models.catalog import spec_of
from jaxdp.models.model import Model
from jaxdp.studies.defence import Defended, check_defence, defend
from jaxdp.studies.settings import AGGREGATIONS, Defence, Scoring
from jaxdp.studies.shadows import Report, Shadows, check_num_shadows, run_shadows
from jaxdp.tasks.task import Fit
from jaxdp.training.checkpoints import Checkpoints, read_latest
from jaxdp.training.evaluation import fit_rows
from jaxdp.training.job import Job, Wrapper, prepare
from jaxdp.training.outcome import Outcome
from jaxdp.training.settings import Settings
from jaxdp.training.trainer import fit
from jaxdp.transforms.keys import Key, Secret, Stream, host_generator

AWARE = "LiRA, aware of the defence"


class Scored(NamedTuple):
    """A trained model, its training rows' scores, and its fit to both splits.

    A user's rows share a score.
    """

    model: Model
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


@dataclasses.dataclass(frozen=True)
class _Scorer(Wrapper):
    """Tracks GNQ with this `ridge`, if it has one."""

    # The examples of a short batch would score higher for no reason of their own.
    even_batches = True
    reports_quality = False

    ridge: float | None

    def tracker(self, num_examples: int) -> optax.GradientTransformation | None:
        return None if self.ridge is None else track_gnq(self.ridge, num_examples)


class Study:
    """A study whose settings have all been checked.

    `run` carries it out, in `num_runs` training runs.

    It scores, drops and attacks units: users if the data has any, and otherwise rows. The pool has
    the training units, and then the held-out ones.
    """

    def __init__(
        self,
        settings: Settings,
        dataset: Dataset,
        scoring: Scoring,
        defence: Defence | None,
        key: Key | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        if settings.spec.generates:
            raise InputError(
                f"--model={settings['model']} makes samples, and classifies nothing. "
                "Use it in train, or with --canaries=gradient."
            )
        self._dataset = dataset
        self._scoring = scoring
        self._defence = defence
        self._checkpoints = checkpoints
        size = dataset.exact_count
        if defence:
            check_defence(size, defence.fraction, defence.rounds)
            if defence.num_shadows:
                check_num_shadows(defence.num_shadows, 4)
            if defence.balance_classes and (
                dataset.task.label_kind != "class" or dataset.users is not None
            ):
                raise InputError(
                    "--balance_classes needs one class for each row, and no --users. Drop the flag."
                )
        self.num_runs = (1 + defence.num_shadows) * (1 + defence.rounds) if defence else 1
        evaluations = None if settings["noise_decay"] else 1
        self._job = prepare(
            settings, dataset, key, wrapper=_Scorer(scoring.ridge), evaluations=evaluations
        )
        check_batch_size(settings["microbatch_size"] or self._job.config.optimizer.batch_size)
        self._job.wrapper.tracker(size)  # which checks the ridge
        # NumPy's own generator, because the children that ours spawns do not follow from its key.
        words = host_generator(self._job.key, Stream.STUDY).integers(2**32, size=8)
        self._random = np.random.default_rng(words)
        self._pool = Split(*map(np.concatenate, zip(dataset.train, dataset.held_out, strict=True)))
        held_out = _units(dataset.held_out, dataset.held_out_users)
        self._owners = np.concatenate([_units(dataset.train, dataset.users), size + held_out])
        # The attacker must tell some training units from as many held-out ones, and knows the other
        # training units.
        self._members = np.arange(self._owners.max() + 1) < size
        self._questioned, count = np.zeros_like(self._members), min(size, held_out.max() + 1)
        for side in (self._members, ~self._members):
            self._questioned[self._random.choice(np.flatnonzero(side), count, replace=False)] = True

    def run(self, report: Report = lambda _: None) -> Exposure:
        if self._checkpoints:  # so that the flags and the key are kept where `--resume` looks
            self._checkpoints.save(0, {"settings": self._job.config.flags()}, {})
        first = self._fit(self._job, "first", report)
        # The later runs keep the first one's scale, and so share their compiled steps.
        self._dataset = dataclasses.replace(self._dataset, label_scale=first.model.task.scale)
        before, after = self._examine(first, self._members), None
        dropped_in, plain, aware = np.zeros(len(self._members), int), None, None
        if self._defence:
            found = self._defend(self._defence, self._members, self._random, report, first)
            dropped_in[self._members] = found.dropped_in
            after = self._examine(found.model, self._members & (dropped_in == 0))
            if self._defence.num_shadows:
                plain, aware = self._train_shadows(self._defence, report)
        dropped = dropped_in[self._questioned] > 0
        results = self._attack("before", before, dropped, plain, None)
        if after:
            results += self._attack("after", after, dropped, plain, aware)
        of_rows = dropped_in[self._owners[: len(before.scores)]]
        outsiders = int((self._questioned & ~self._members).sum())
        return Exposure(
            Settings(**first.settings),
            self._scoring,
            self._defence,
            before,
            after,
            of_rows,
            results,
            outsiders,
        )

    def _fit(self, job: Job, name: str, report: Report) -> Outcome:
        checkpoints = self._checkpoints and self._checkpoints.for_run(name)
        resumed = read_latest(checkpoints.folder) if checkpoints else None
        if resumed:
            report(resumed.record["step"] / job.steps)
        return fit(job, lambda _: report(1 / job.steps), checkpoints, resumed)

    def _train(
        self, members: np.ndarray, random: np.random.Generator, report: Report, ridge: float | None
    ) -> Outcome:
        rows = members[self._owners]
        users = None if self._dataset.users is None else self._owners[rows]
        dataset = dataclasses.replace(
            self._dataset, train=Split(*(column[rows] for column in self._pool)), users=users
        )
        job = self._job.on_other_rows(dataset, Secret(random.bytes(32)), _Scorer(ridge))
        return self._fit(job, f"run-{random.bytes(8).hex()}", report)

    def _defend(
        self,
        defence: Defence,
        members: np.ndarray,
        random: np.random.Generator,
        report: Report,
        first: Outcome | None = None,
    ) -> Defended:
        """Applies the defence to `members`.

        The target has its `first` run already, and scores its last one too.
        """

        def train(kept: np.ndarray) -> tuple[Outcome, np.ndarray]:
            outcome = first if first and kept.all() else retrain(kept, self._scoring.ridge)
            return outcome, self._scores(_tracked(outcome, kept))

        def retrain(kept: np.ndarray, ridge: float | None = None) -> Outcome:
            return self._train(_spread(kept, members), random, report, ridge)

        return defend(
            train,
            int(members.sum()),
            fraction=defence.fraction,
            rounds=defence.rounds,
            labels=self._pool.labels[members] if defence.balance_classes else None,
            retrain=None if first else retrain,
        )

    def _scores(self, tracked: TrackedGNQ) -> np.ndarray:
        return getattr(tracked, AGGREGATIONS[self._scoring.aggregation])

    def _measure(self, model: Model, params: Any, rows: Split) -> Fit:
        found = fit_rows(model, params, rows, self._dataset.num_classes)
        if not (np.isfinite(found.loss).all() and np.isfinite(found.log_odds).all()):
            rate = self._job.config.optimizer.learning_rate
            raise InputError(
                f"The model diverged. Lower --learning_rate={rate}, or scale the inputs."
            )
        return found

    def _of_questioned(self, model: Model, params: Any) -> tuple[np.ndarray, np.ndarray]:
        """The log odds and the loss of each unit in question.

        A user's are the means over its rows.
        """
        rows = self._questioned[self._owners]
        found = self._measure(model, params, Split(*(column[rows] for column in self._pool)))
        units = np.unique(self._owners[rows], return_inverse=True)[1]
        return np.bincount(units, found.log_odds) / np.bincount(units), np.bincount(
            units, found.loss
        ) / np.bincount(units)

    def _examine(self, outcome: Outcome, members: np.ndarray) -> Scored:
        model, params = outcome.model, outcome.params
        train, held_out = (
            self._measure(model, params, rows)
            for rows in (self._dataset.train, self._dataset.held_out)
        )
        owners = self._owners[: len(train.loss)]
        tracked = jax.tree.map(lambda x: x[owners] if x.ndim else x, _tracked(outcome, members))
        return Scored(
            model,
            params,
            self._scores(tracked),
            tracked,
            train,
            held_out,
            outcome.curve[-1].accuracy,
        )

    def _train_shadows(self, defence: Defence, report: Report) -> tuple[Shadows, Shadows]:
        """Shadows that apply the defence.

        Their first runs are the shadows of an attacker who does not know of it.
        """

        def observe(members: np.ndarray, random: np.random.Generator, report: Report) -> np.ndarray:
            found = self._defend(defence, members, random, report)
            return np.array(
                [
                    self._of_questioned(run.model, run.params)[0]
                    for run in (found.undefended, found.model)
                ]
            )

        known = self._members & ~self._questioned
        both, members = run_shadows(
            observe, self._questioned, known, defence.num_shadows, self._random, report
        )
        return Shadows(both[:, 0], members), Shadows(both[:, 1], members)

    def _attack(
        self,
        stage: str,
        target: Scored,
        dropped: np.ndarray,
        plain: Shadows | None,
        aware: Shadows | None,
    ) -> list[Attack]:
        log_odds, loss = self._of_questioned(target.model, target.params)
        scores = {"Loss threshold": attacks.loss_threshold(loss)}
        if spec_of(self._job.config.model.name).is_pretrained:
            _, untuned = self._of_questioned(target.model, self._job.initial)
            scores["Loss against the untuned model"] = attacks.loss_against_reference(loss, untuned)
        if plain:
            scores |= {
                "LiRA": attacks.lira(log_odds, *plain),
                "RMIA": attacks.rmia(log_odds, *plain),
            }
        if aware:
            scores[AWARE] = attacks.lira(log_odds, *aware)
        inside = self._members[self._questioned]
        groups = {"all": inside} | (
            {"kept": inside & ~dropped, "dropped": dropped} if self._defence else {}
        )
        return [
            Attack(name, stage, group, int(rows.sum()), attacks.roc(values[rows], values[~inside]))
            for group, rows in groups.items()
            if rows.any()
            for name, values in scores.items()
        ]


def _units(split: Split, users: np.ndarray | None) -> np.ndarray:
    """Each row's unit, numbered as the trainer numbers its examples."""
    return (
        np.arange(len(split.labels)) if users is None else np.unique(users, return_inverse=True)[1]
    )


def _spread(values: np.ndarray, members: np.ndarray) -> np.ndarray:
    """From an entry for each member to one for everyone. The others get zeros."""
    everyone = np.zeros((len(members), *values.shape[1:]), values.dtype)
    everyone[members] = values
    return everyone


def _tracked(outcome: Outcome, members: np.ndarray) -> TrackedGNQ:
    return jax.tree.map(
        lambda x: _spread(np.asarray(x), members) if x.ndim else x, tracked_gnq(outcome.tracked)
    )
