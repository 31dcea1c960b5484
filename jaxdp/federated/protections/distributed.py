"""Distributed DP (Agarwal et al. 2021): each client adds a share of Skellam noise, inside a secure
sum.
"""

import dataclasses

import numpy as np

from jaxdp.accounting import generators
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.accounting.skellam import Grid, finest_grid
from jaxdp.errors import InputError, spelt
from jaxdp.federated.cohorts import Cohorts
from jaxdp.federated.encoding import Noised
from jaxdp.federated.protections.masked import SecureAggregation
from jaxdp.plan.ledger import Ledger


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distributed(SecureAggregation):
    adds_noise = True
    generator_names = generators.ON_HOST

    epsilon: float | None = None
    delta: float | None = None
    noise_multiplier: float | None = None
    bits: int = 16

    def encoding(
        self, cohorts: Cohorts, size: int, noise: float, random: np.random.Generator
    ) -> Noised:
        return Noised(self.max_norm, self.grid(cohorts, noise), random)

    def grid(self, cohorts: Cohorts, noise: float) -> Grid:
        """Returns the finest integer grid on which the noisy sum fits the bits."""
        layouts = [self.layout(cohorts, size) for size in cohorts.extremes]
        honest = min(layout.threshold - layout.colluders for layout in layouts)
        grid = finest_grid(
            cohorts.num_weights, int(self.bits), noise, max(cohorts.extremes), honest
        )
        return grid._replace(is_dealt=cohorts.is_dealt)

    def check(self, cohorts: Cohorts, delta: float | None) -> None:
        super().check(cohorts, delta)
        self.grid(cohorts, 0)  # fails now if the updates alone do not fit the bits
        chance = self._failure(cohorts) * cohorts.turns(cohorts.rounds)
        if delta and chance > delta / 2:
            raise InputError(
                f"The masks fail with a chance of up to {chance:.2g}, which "
                f"{spelt('delta')}={delta:g} cannot cover. "
                "Use a larger delta, fewer rounds, or less collusion."
            )

    def account(self, cohorts: Cohorts, noise: float, rounds: int, delta: float) -> Guarantee:
        found = self.grid(cohorts, noise).guarantee(
            cohorts.turns(rounds), delta, cohorts.rate, rounds, self._failure(cohorts)
        )
        colluders = self.layout(cohorts, min(cohorts.extremes)).colluders
        server = (
            f"an honest-but-curious server, with up to {colluders:,} clients of each "
            "cohort on its side"
        )
        return dataclasses.replace(
            found, method=f"{self.bits}-bit secure sums under Skellam noise", holds_against=server
        )

    def ledger(self, cohorts: Cohorts, noise: float, guarantee: Guarantee) -> Ledger:
        return {
            "kind": "skellam",
            "grid": self.grid(cohorts, noise),
            "turns": cohorts.turns(guarantee.steps),
            "delta": guarantee.delta,
            "sampling_rate": guarantee.sampling_rate,
            "rounds": guarantee.steps,
            "failure": self._failure(cohorts),
        }

    def _failure(self, cohorts: Cohorts) -> float:
        return max(self.layout(cohorts, size).failure for size in cohorts.extremes)
