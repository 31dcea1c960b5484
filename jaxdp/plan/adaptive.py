"""`AdaptivePlan`: a run that may change its settings on what it has released, and stops within its budget."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.accounting import budget, phases
from jaxdp.accounting.filter import make_filter
from jaxdp.accounting.guarantee import Guarantee, round_up
from jaxdp.accounting.schedule import count_steps
from jaxdp.errors import InputError, require_positive
from jaxdp.plan import aggregate, ledger
from jaxdp.plan.design import make_design
from jaxdp.plan.plan import Plan, check_levels
from jaxdp.sampling.samplers import PoissonSampler
from jaxdp.transforms.clipping import Clipping
from jaxdp.transforms.keys import Key
from jaxdp.transforms.release import Levels


class AdaptivePlan(Plan):
    """A `Plan` under a privacy filter, with Poisson sampling.

    It starts with the noise at which the budget lasts for `epochs` or `steps`, and its attributes
    keep those first settings. `batches` ends when the next step would overspend. Its guarantee is
    the whole `epsilon` even if it stops early, since a filter bounds no less.

    Args:
        epsilon: the budget of the whole run.
        num_examples, batch_size, max_norm, epochs, steps, delta, key, unit, clipping, secure,
            noisy_count, statistics_share: as for `Plan`.

    Example:
        >>> plan = jaxdp.AdaptivePlan(num_examples=1000, batch_size=100, steps=20, epsilon=3, max_norm=1)
        >>> state = plan.aggregate().init(jnp.zeros(2))
        >>> state = plan.adapt(state, noise_multiplier=2 * plan.noise_multiplier)
        >>> plan.steps_left() > 20
        True
    """

    _ADAPTS = Levels._fields
    _COUNTS = (*Plan._COUNTS, "noise", "size", "past", "spent")

    def __init__(
        self,
        *,
        num_examples: int,
        batch_size: float,
        epsilon: float,
        max_norm: float,
        epochs: float | None = None,
        steps: int | None = None,
        delta: float | None = None,
        key: Key | None = None,
        unit: str = "example",
        clipping: Clipping | str = "flat",
        secure: bool = True,
        noisy_count: bool = False,
        statistics_share: float | None = None,
    ) -> None:
        require_positive(epsilon=epsilon)
        design = make_design(num_examples, batch_size, epochs, steps, delta, statistics_share=statistics_share)
        self.epsilon, rate = float(epsilon), design.batch_size / design.num_examples
        self._filter, noise = make_filter(self.epsilon, design.delta, rate, design.steps, 1 - (statistics_share or 0))
        run: dict[str, Any] = {"num_examples": num_examples, "batch_size": batch_size, "steps": design.steps}
        super().__init__(
            **run,
            noise_multiplier=noise,
            max_norm=max_norm,
            delta=delta,
            key=key,
            unit=unit,
            clipping=clipping,
            secure=secure,
            noisy_count=noisy_count,
        )
        self._spec = dataclasses.replace(self._spec, epsilon=self.epsilon, filter_statistics_share=statistics_share)
        self._noise, self._size, self._past, self._spent = noise, float(batch_size), list[phases.Phase](), 0.0
        if statistics_share:  # a Gaussian mechanism costs order / 2z²
            self._spent = statistics_share * self._filter.allowance
            self._statistics_noise = float(round_up(math.sqrt(self._filter.order / (2 * self._spent)), 5))

    @classmethod
    def calibrate(cls, **settings: Any) -> "AdaptivePlan":
        """The same as making one, since it always starts from `epsilon`."""
        return cls(**settings)

    def adapt(
        self,
        state: Any,
        *,
        noise_multiplier: float | None = None,
        batch_size: float | None = None,
        max_norm: float | None = None,
    ) -> Any:
        """`state` with new settings for the steps to come. Call it after an update, and before the next batch.

        The settings may depend on the noisy updates and on public data, but on no loss or norm of the training data.
        """
        self.guarantee(state)
        noise = self._noise if noise_multiplier is None else noise_multiplier
        size = self._size if batch_size is None else batch_size
        check_levels(noise, self.max_norm if max_norm is None else max_norm)
        count_steps(self.num_examples, size, None, 1, "poisson")
        budget.check_sampling(size / self.num_examples, 1, "poisson")
        current = self._current()
        self._spent += current.steps * self._cost()
        self._past = [*self._past, current]  # a snapshot may hold the old list
        self._noise, self._size = float(noise), float(size)
        levels = Levels(max_norm, noise, size)._asdict()
        return aggregate.with_levels(state, {name: jnp.float32(x) for name, x in levels.items() if x is not None})

    def steps_left(self) -> int:
        """How many more batches the budget allows at the present settings."""
        return max(0, math.floor((self._filter.allowance - self._spent) / self._cost()) - self._current().steps)

    def guarantee(self, state: Any) -> Guarantee:
        found = super().guarantee(state)
        (release,) = (node.release for node in aggregate.states_in(state))
        noise, size = jax.device_get((release.adapted["noise_multiplier"], release.adapted["batch_size"]))
        if (noise, size) != (np.float32(self._noise), np.float32(self._size)):
            raise InputError(
                "This state lacks the settings that were charged. Go on with the state that adapt returns."
            )
        return found

    def guarantee_after(self, steps: int) -> Guarantee:
        """The filter's, whatever `steps`. It describes the steps taken so far."""
        taken = [*self._past, self._current()]
        return self._named(self._filter.guarantee(self.epsilon, self.delta, taken, self._statistics_noise))

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self._past = [phases.Phase(*phase) for phase in self._past]

    def _ledger(self) -> ledger.Ledger:
        limit = {"kind": "filter", "epsilon": self.epsilon, "delta": self.delta, "order": self._filter.order}
        return limit | {"taken": [*self._past, self._current()], "statistics_noise": self._statistics_noise}

    def _sampler(self) -> PoissonSampler:
        return PoissonSampler(self.num_examples, self._size, self._sampling_key)

    def _current(self) -> phases.Phase:
        return phases.Phase(
            self._drawn - sum(phase.steps for phase in self._past), self._size / self.num_examples, self._noise
        )

    def _cost(self) -> float:
        return self._filter.cost(self._noise, self._size / self.num_examples)
