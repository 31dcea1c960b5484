"""A whole run has three parts: noisy facts about the data, training, and noisy metrics of the
held-out rows.

Everyone is in the facts, and then in training or in the metrics, never in both. Training's settings
follow from the facts, which a fixed composition would not cover. So the facts' ε and δ are added to
the larger of the other two's, and such sums hold however each part was chosen (Rogers et al. 2016).
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from jaxdp.accounting import budget
from jaxdp.accounting.guarantee import EVALUATION, Guarantee
from jaxdp.accounting.selection import RunCount
from jaxdp.accounting.trade_off import TradeOff


class Facts(NamedTuple):
    """Counts of the units, under geometric noise, and then tallies that together are one Gaussian
    mechanism.
    """

    count_epsilon: float
    noise_multiplier: float | None
    gaussian_delta: float
    leak: float  # the chance that some name which only one unit holds is selected
    replaces: bool  # whether neighbours replace a unit, which moves a tally twice as far

    @property
    def epsilon(self) -> float:
        return self.count_epsilon + self._gaussian_epsilon

    @property
    def delta(self) -> float:
        # A leak can befall either neighbour, and on one side of the inequality it is multiplied.
        return self.gaussian_delta + self.leak * (1 + math.exp(self._gaussian_epsilon))

    @property
    def _gaussian_epsilon(self) -> float:
        if self.noise_multiplier is None:
            return 0.0
        return gaussian_epsilon(self.noise_multiplier, self.gaussian_delta, self.replaces)


@dataclasses.dataclass(frozen=True)
class WholeRun:
    """What a run spends beside training.

    `epsilon` and `delta` are the limits that the facts were taken from.
    """

    facts: Facts | None = None
    evaluation_noise: float | None = None  # all the metrics together are one Gaussian mechanism
    epsilon: float | None = None
    delta: float | None = None

    def epsilon_left(self, epsilon: float) -> float:
        """For training, and as much again for the held-out rows."""
        return (epsilon - self.facts.epsilon) * (1 - 1e-12) if self.facts else epsilon

    def delta_left(self, delta: float | None) -> float | None:
        return (self.delta - self.facts.delta) * (1 - 1e-12) if self.facts and self.delta else delta

    def with_evaluation(self, training: Guarantee) -> "WholeRun":
        """With the least noise on the metrics that adds nothing to ε."""
        spent = functools.partial(_evaluation_epsilon, training)
        noise = budget.least_noise(
            lambda noise: spent(noise) / training.epsilon, "the metrics' share of ε"
        )
        return dataclasses.replace(self, evaluation_noise=noise)

    def guarantee(self, training: Guarantee) -> Guarantee:
        epsilon = self.spent(training)
        delta = training.delta + (self.facts.delta if self.facts else 0)
        if self.facts:
            # What a part spends depends on the noisy facts. Only the limit holds whatever they are.
            epsilon, delta = max(epsilon, self.epsilon or 0), max(delta, self.delta or 0)
        return dataclasses.replace(
            training,
            epsilon=epsilon,
            delta=delta,
            not_covered=tuple(
                item
                for item in training.not_covered
                if item != EVALUATION or not self.evaluation_noise
            ),
            facts=self.facts and (self.facts.epsilon, self.facts.delta),
            evaluation_noise=self.evaluation_noise,
        )

    def spent(self, training: Guarantee, evaluated: float = 1) -> float:
        """The ε of the parts as they ran, once a share of the metrics' budget is `evaluated`."""
        noise = self.evaluation_noise
        held_out = _evaluation_epsilon(training, noise / math.sqrt(evaluated)) if noise else 0
        return (self.facts.epsilon if self.facts else 0) + max(training.epsilon, held_out)

    def curve(self, training: Guarantee, curve: TradeOff) -> TradeOff:
        whole = self.guarantee(training)
        if self.facts or training.search:
            return TradeOff(whole.epsilon, whole.delta)
        if self.evaluation_noise is None:
            return curve
        held_out = _gaussian_curve(training, self.evaluation_noise)
        epsilons = np.linspace(0, 2 * whole.epsilon, 2001)
        return TradeOff(epsilons, np.maximum(curve.delta(epsilons), held_out.delta(epsilons)))


def gaussian_epsilon(noise_multiplier: float, delta: float, replaces: bool) -> float:
    return budget.account(
        noise_multiplier, 1.0, 1, delta, "fixed" if replaces else "poisson"
    ).epsilon


def _gaussian_curve(training: Guarantee, noise_multiplier: float) -> TradeOff:
    return TradeOff.gaussian(
        (2 if training.neighbouring == "replace_one" else 1) / noise_multiplier
    )


def _evaluation_epsilon(training: Guarantee, noise_multiplier: float) -> float:
    """In a search, each run has its own metrics, and only the best run's are released."""
    if training.search is None:
        return gaussian_epsilon(
            noise_multiplier, training.delta, training.neighbouring == "replace_one"
        )
    distribution, mean = training.search
    return RunCount(mean, distribution).epsilon(
        [_gaussian_curve(training, noise_multiplier)], training.delta
    )
