"""How many steps a plan may take, how it draws them, and what they cost."""

import math
from collections.abc import Mapping
from typing import Any

from jaxdp.accounting import phases
from jaxdp.accounting.filter import Filter
from jaxdp.accounting.guarantee import Guarantee, round_up
from jaxdp.plan.design import Design
from jaxdp.plan.ledger import Ledger, of_design
from jaxdp.plan.spec import Spec
from jaxdp.sampling.samplers import FixedSizeSampler, PoissonSampler
from jaxdp.transforms.release import Levels


class Budget:
    """A budget whose every step is planned beforehand. `drawn` is the number of batches so far.

    Attributes:
        adapts: the fields of `Levels` that may change as the run goes.
        design: all the steps, if they are known beforehand.
        statistics_noise: the noise multiplier of the share that is set aside for statistics, if
            any.
    """

    adapts: tuple[str, ...] = ()

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.design: Design | None = spec.design
        self.statistics_noise = spec.design.statistics_noise(spec.noise_multiplier)

    def steps_left(self, drawn: int) -> int:
        return self._spec.design.steps - drawn

    def sampler(self, drawn: int, key: tuple[int, ...]) -> FixedSizeSampler:
        return self._spec.design.sampler(drawn, key)

    def guarantee(self, steps: int, drawn: int) -> Guarantee:
        """After `steps` steps."""
        return self._spec.design.account(self._spec.noise_multiplier, steps)

    def ledger(self, drawn: int) -> Ledger:
        return of_design(self._spec.design, self._spec.noise_multiplier, drawn)

    def stored(self) -> dict[str, Any]:
        """What a snapshot must hold of it, beside the spec."""
        return {}

    def restore(self, stored: Mapping[str, Any]) -> None:
        """Takes back what `stored` gave."""


class FilterBudget(Budget):
    """A budget under a privacy filter. Its noise and batch size may change between steps."""

    adapts = Levels._fields

    def __init__(self, spec: Spec, epsilon: float, privacy_filter: Filter) -> None:
        super().__init__(spec)
        self.design, self.filter, self._epsilon = None, privacy_filter, epsilon
        self.noise_multiplier = spec.noise_multiplier
        self.batch_size = float(spec.design.batch_size)
        self._past: list[phases.Phase] = []
        self._spent = 0.0  # on statistics and the past phases, in the filter's own units
        if spec.filter_statistics_share:  # a Gaussian mechanism costs order / 2z²
            self._spent = spec.filter_statistics_share * privacy_filter.allowance
            self.statistics_noise = float(
                round_up(math.sqrt(privacy_filter.order / (2 * self._spent)), 5)
            )

    def begin_phase(self, drawn: int, noise_multiplier: float, batch_size: float) -> None:
        ended = self._current_phase(drawn)
        self._spent += ended.steps * self._step_cost()
        self._past = [*self._past, ended]  # a snapshot may hold the old list
        self.noise_multiplier, self.batch_size = float(noise_multiplier), float(batch_size)

    def steps_left(self, drawn: int) -> int:
        affordable = math.floor((self.filter.allowance - self._spent) / self._step_cost())
        return max(0, affordable - self._current_phase(drawn).steps)

    def sampler(self, drawn: int, key: tuple[int, ...]) -> PoissonSampler:
        return PoissonSampler(self._spec.design.num_examples, self.batch_size, key)

    def guarantee(self, steps: int, drawn: int) -> Guarantee:
        """The filter's, whatever `steps`. It describes the steps taken so far."""
        taken = [*self._past, self._current_phase(drawn)]
        return self.filter.guarantee(
            self._epsilon, self._spec.design.delta, taken, self.statistics_noise
        )

    def ledger(self, drawn: int) -> Ledger:
        return {
            "kind": "filter",
            "epsilon": self._epsilon,
            "delta": self._spec.design.delta,
            "order": self.filter.order,
            "taken": [*self._past, self._current_phase(drawn)],
            "statistics_noise": self.statistics_noise,
        }

    def stored(self) -> dict[str, Any]:
        return {
            "noise": self.noise_multiplier,
            "size": self.batch_size,
            "past": self._past,
            "spent": self._spent,
        }

    def restore(self, stored: Mapping[str, Any]) -> None:
        self.noise_multiplier = stored["noise"]
        self.batch_size = stored["size"]
        self._spent = stored["spent"]
        self._past = [phases.Phase(*phase) for phase in stored["past"]]

    def _current_phase(self, drawn: int) -> phases.Phase:
        steps = drawn - sum(phase.steps for phase in self._past)
        return phases.Phase(
            steps, self.batch_size / self._spec.design.num_examples, self.noise_multiplier
        )

    def _step_cost(self) -> float:
        return self.filter.cost(
            self.noise_multiplier, self.batch_size / self._spec.design.num_examples
        )
