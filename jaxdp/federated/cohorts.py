"""Who takes part in which round, and the other public facts that a guarantee is worked out from."""

import dataclasses
import math

import numpy as np

from jaxdp.sampling.samplers import EvenShuffleSampler, FixedSizeSampler, PoissonSampler


@dataclasses.dataclass(frozen=True)
class Cohorts:
    """The shape of a run in rounds.

    Attributes:
        sizes: each client's number of rows.
        count: the number of clients. Under Poisson sampling it may be noisy.
        takes_turns: whether each client is called once in each pass. Only a trusted server's
            sample is secret, and without that secrecy, turns give each client the fewest rounds.
        is_dealt: whether coins dealt the clients their rows, so that ε is for one row.
        num_weights: the model's size.
    """

    sizes: np.ndarray
    count: int
    cohort_size: int
    takes_turns: bool
    is_dealt: bool
    rounds: int
    local_steps: int
    batch_size: int
    num_weights: int

    @property
    def rate(self) -> float:
        return self.cohort_size / self.count

    @property
    def mean_size(self) -> float:
        """Of a cohort. The server divides its sum by this."""
        return len(self.sizes) / self._rounds_per_pass if self.takes_turns else self.cohort_size

    @property
    def extremes(self) -> tuple[int, int]:
        """The smallest and the largest cohort, when clients take turns."""
        return math.floor(self.mean_size), math.ceil(self.mean_size)

    def turns(self, rounds: int) -> int:
        """The most of these rounds that one client is in, when clients take turns."""
        return math.ceil(rounds / self._rounds_per_pass)

    def sampler(self, key: tuple[int, ...]) -> FixedSizeSampler:
        assert self.count == len(self.sizes) or not self.takes_turns, (
            "turns need the true number of clients"
        )
        sampler = EvenShuffleSampler if self.takes_turns else PoissonSampler
        return sampler(self.count, self.cohort_size, key, length=len(self.sizes))

    @property
    def _rounds_per_pass(self) -> int:
        return math.ceil(len(self.sizes) / self.cohort_size)
