"""`AdaptivePlan`: a run that may change its settings on what it has released, and stops within its
budget.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.accounting import budget
from jaxdp.accounting.filter import make_filter
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.accounting.schedule import count_steps
from jaxdp.errors import InputError, require_positive
from jaxdp.plan import aggregate
from jaxdp.plan.budgets import FilterBudget
from jaxdp.plan.design import make_design
from jaxdp.plan.plan import Plan, check_levels
from jaxdp.plan.spec import Spec
from jaxdp.transforms.clipping import Clipping, as_clipping
from jaxdp.transforms.keys import Key
from jaxdp.transforms.release import Levels


class AdaptivePlan(Plan):
    """A `Plan` under a privacy filter, with Poisson sampling.

    It starts with the noise at which the budget lasts for `epochs` or `steps`, and its attributes
    keep those first settings. `batches` ends when the next step would overspend. Its guarantee is
    the whole `epsilon` even if it stops early, since a filter bounds no less. `steps_left` is at
    the present settings.

    Args:
        epsilon: the budget of the whole run.
        num_examples, batch_size, max_norm, epochs, steps, delta, key, unit, clipping, secure,
            noisy_count, statistics_share: as for `Plan`.

    Example:
        >>> run = dict(num_examples=1000, batch_size=100, steps=20)
        >>> plan = jaxdp.AdaptivePlan(**run, epsilon=3, max_norm=1)
        >>> state = plan.aggregate().init(jnp.zeros(2))
        >>> state = plan.adapt(state, noise_multiplier=2 * plan.noise_multiplier)
        >>> plan.steps_left() > 20
        True
    """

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
        design = make_design(
            num_examples, batch_size, epochs, steps, delta, statistics_share=statistics_share
        )
        self.epsilon, rate = float(epsilon), design.batch_size / design.num_examples
        privacy_filter, noise = make_filter(
            self.epsilon, design.delta, rate, design.steps, 1 - (statistics_share or 0)
        )
        check_levels(noise, max_norm)
        # The filter pays for the statistics, so the steps' own design has none.
        design = make_design(num_examples, batch_size, None, design.steps, delta)
        shared = (
            design,
            float(noise),
            float(max_norm),
            unit,
            as_clipping(clipping),
            bool(noisy_count),
        )
        spec = Spec(*shared, epsilon=self.epsilon, filter_statistics_share=statistics_share)
        self._filtered = FilterBudget(spec, self.epsilon, privacy_filter)
        self._begin(spec, self._filtered, key, secure)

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
        """`state` with new settings for the steps to come.

        Call it after an update, and before the next batch.

        The settings may depend on the noisy updates and on public data, but on no loss or norm of
        the training data.
        """
        self.guarantee(state)
        noise = self._filtered.noise_multiplier if noise_multiplier is None else noise_multiplier
        size = self._filtered.batch_size if batch_size is None else batch_size
        check_levels(noise, self.max_norm if max_norm is None else max_norm)
        count_steps(self.num_examples, size, None, 1, "poisson")
        budget.check_sampling(size / self.num_examples, 1, "poisson")
        self._filtered.begin_phase(self._spending.drawn, noise, size)
        levels = Levels(max_norm, noise, size)._asdict()
        return aggregate.with_levels(
            state, {name: jnp.float32(x) for name, x in levels.items() if x is not None}
        )

    def guarantee(self, state: Any) -> Guarantee:
        found = super().guarantee(state)
        (release,) = (node.release for node in aggregate.states_in(state))
        noise, size = jax.device_get(
            (release.adapted["noise_multiplier"], release.adapted["batch_size"])
        )
        if (noise, size) != (
            np.float32(self._filtered.noise_multiplier),
            np.float32(self._filtered.batch_size),
        ):
            raise InputError(
                "This state lacks the settings that were charged. "
                "Go on with the state that adapt returns."
            )
        return found
