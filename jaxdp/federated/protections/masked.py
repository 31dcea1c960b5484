"""Secure aggregation: masks let the server read only each round's sum.

That alone guarantees nothing.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxdp.errors import InputError, spelt
from jaxdp.federated import encoding
from jaxdp.federated.cohorts import Cohorts
from jaxdp.federated.protections.protection import Protection, as_one_example
from jaxdp.federated.secure_sum import Layout
from jaxdp.transforms.aggregate import clip_and_sum


@dataclasses.dataclass(frozen=True, kw_only=True)
class SecureAggregation(Protection):
    sums_factored = False
    may_be_asynchronous = False

    max_norm: float = 0.1
    bits: int = 32
    tolerated_dropout: float = 0.0
    collusion: float = 0.0

    def message(self, update: Any, noise: float, key: jax.Array) -> Any:
        return as_one_example(clip_and_sum(self.max_norm), update)

    def layout(self, cohorts: Cohorts, size: int) -> Layout:
        """Returns the public terms of a round with `size` clients."""
        dropped, colluders = (
            int(size * share + 1e-9) for share in (self.tolerated_dropout, self.collusion)
        )
        return Layout(size, cohorts.num_weights, int(self.bits), size - dropped, colluders)

    def encoding(
        self, cohorts: Cohorts, size: int, noise: float, random: np.random.Generator
    ) -> encoding.FixedPoint | encoding.Noised:
        """Returns how that round's updates become integers."""
        return encoding.FixedPoint(self.max_norm, int(self.bits), size)

    def bytes_sent(self, cohorts: Cohorts) -> int:
        return self.layout(cohorts, max(cohorts.extremes)).bytes_sent

    def check(self, cohorts: Cohorts, delta: float | None) -> None:
        least, most = (self.layout(cohorts, size) for size in cohorts.extremes)
        if least.threshold - least.colluders < 2:
            raise InputError(
                f"{spelt('cohort_size')}={cohorts.cohort_size} leaves a client alone in its sum. "
                "Use a larger cohort."
            )
        if not self.adds_noise and 2 ** (self.bits - 1) <= 2 * most.size:
            raise InputError(
                f"{spelt('bits')}={self.bits} cannot hold the sum of {most.size:,} updates. "
                "Use more bits."
            )
