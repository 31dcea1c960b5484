"""Follows a run on its held-out rows: exactly for the owner, and with noise for everyone else."""

import dataclasses
import math
from typing import Any, Protocol

import numpy as np
import optax

from jaxdp.accounting.guarantee import Guarantee
from jaxdp.accounting.whole_run import WholeRun
from jaxdp.data.dataset import Dataset
from jaxdp.errors import InputError
from jaxdp.models.model import Model
from jaxdp.plan.plan import Plan
from jaxdp.training.evaluation import NoisyEvaluation, exact_metrics
from jaxdp.training.history import History
from jaxdp.training.outcome import Point
from jaxdp.training.settings import Settings
from jaxdp.transforms.keys import Key


class DivergedError(InputError):
    """The weights, or the held-out loss where that is public, are not finite."""


class Watched(Protocol):
    dataset: Dataset
    settings: Settings
    model: Model
    plan: Plan | None
    whole: WholeRun
    seed: Key | None
    steps: int

    def fit(self, params: Any) -> np.ndarray: ...


class Watcher:
    """It adds points to `history`. A run has at most `early` evaluations before its last."""

    def __init__(self, run: Watched, early: int, history: History) -> None:
        self._run, self._history = run, history
        self._last_fit: np.ndarray | None = None
        noise = run.whole.evaluation_noise
        self._noisy = NoisyEvaluation(noise, early, run.seed, run.dataset) if noise else None

    def guarantee_after(self, step: int) -> Guarantee | None:
        """With the ε that the run's parts will have spent by then."""
        run = self._run
        if run.plan is None:
            return None
        training = run.plan.guarantee_after(step)
        whole = run.whole.guarantee(training)
        if step >= run.steps:
            return whole
        evaluated = self._noisy.early_share * (len(self._history.noisy_curve) + 1) if self._noisy else 1
        return dataclasses.replace(whole, epsilon=run.whole.spent(training, evaluated))

    def evaluate(self, params: Any) -> None:
        run, step = self._run, self._history.steps
        self._last_fit = fit = run.fit(params)
        accuracy, loss = exact_metrics(fit, run.dataset.held_out.labels)
        # One held-out row can make the exact loss infinite, and must not be what stops a run.
        if not math.isfinite(optax.tree.norm(params) if self._noisy else loss):
            rate = run.settings.learning_rate
            raise DivergedError(f"The model diverged by step {step}. Lower learning_rate={rate}, or scale the inputs.")
        epsilon = spent.epsilon if (spent := self.guarantee_after(step)) else None
        self._history.curve.append(Point(step, epsilon, accuracy, loss))
        if self._noisy and run.plan and run.plan.steps_left() and step < run.steps:
            self._history.noisy_curve.append(Point(step, epsilon, *self._noisy(fit, run.model.scale, step)[:2]))

    def public_curve(self, params: Any) -> tuple[list[Point], float | None]:
        """Once the run has ended, with these weights. It comes with the noise in its last accuracy, if any."""
        run, step = self._run, self._history.steps
        if self._noisy is None or run.plan is None:
            return self._history.curve, None
        fit = run.fit(params) if self._last_fit is None else self._last_fit
        epsilon = run.whole.guarantee(run.plan.guarantee_after(step)).epsilon
        accuracy, loss, stddev = self._noisy(fit, run.model.scale, None)
        early = [point for point in self._history.noisy_curve if point.step < step]
        return [*early, Point(step, epsilon, accuracy, loss)], stddev
