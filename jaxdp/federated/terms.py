"""What a protection fixes before the first round: who takes part when, the noise, and the guarantee."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from jaxdp.accounting import budget, dealing, generators
from jaxdp.accounting.guarantee import EVALUATION, TUNING, Guarantee
from jaxdp.accounting.skellam import Grid, TooFewBitsError, finest_grid
from jaxdp.errors import InputError
from jaxdp.federated.secure_sum import Layout
from jaxdp.federated.settings import Federation
from jaxdp.plan.ledger import Ledger, of_like_steps
from jaxdp.sampling.samplers import EvenShuffleSampler, PoissonSampler

EVERYONE = "everyone, the server included"
CLIENT_COUNT = "the number of clients"
NOT_COVERED = (CLIENT_COUNT, EVALUATION, TUNING)
SIZES = "each client's number of examples"


class Terms:
    """For resolved settings, the clients' sizes, and a model of `length` parameters.

    Poisson sampling can take a noisy `count` of the clients. If coins `dealt` them their rows, ε is for one row.
    """

    def __init__(
        self,
        settings: Federation,
        sizes: np.ndarray,
        length: int,
        key: tuple[int, ...],
        seeded: bool,
        count: int | None = None,
        dealt: bool = False,
    ) -> None:
        self._settings, self._sizes, self._length, self._seeded = settings, sizes, length, seeded
        self._count, self._dealt = count or len(sizes), dealt
        self._cohort_size = int(settings.cohort_size or 0)
        self._rounds_per_pass = math.ceil(len(sizes) / self._cohort_size)
        # Only a trusted server's sample is secret. Otherwise clients take turns, which gives each the fewest.
        self._takes_turns = settings.sampling in (None, "shuffle")
        sampler = EvenShuffleSampler if self._takes_turns else PoissonSampler
        assert self._count == len(sizes) or not self._takes_turns, "turns need the true number of clients"
        self.sampler = sampler(self._count, self._cohort_size, key, length=len(sizes))
        self.divisor = len(sizes) / self._rounds_per_pass if self._takes_turns else self._cohort_size
        self._cohort_sizes = math.floor(self.divisor), math.ceil(self.divisor)
        if settings.is_masked:
            self._check_masks()
        self.noise_multiplier = 0.0
        if settings.is_private:
            units = sizes.sum() if settings.protection == "local_example" else self._count
            self._delta = budget.choose_delta(settings.delta, int(units))
            if settings.is_masked:
                self._check_failure()
            self.noise_multiplier = settings.noise_multiplier or budget.least_noise(
                self._share_of_target, f"epsilon={settings.epsilon}"
            )
            budget.require_noise(self.noise_multiplier)
            self.guarantee_after(settings.rounds)  # fails now if the noise does not fit the bits

    def layout(self, size: int) -> Layout:
        settings = self._settings
        dropped, colluders = (
            int(size * (share or 0) + 1e-9) for share in (settings.tolerated_dropout, settings.collusion)
        )
        return Layout(size, self._length, int(settings.bits or 0), size - dropped, colluders)

    @property
    def bytes_sent(self) -> int:
        """The most that a client uploads in a round."""
        return self.layout(self._cohort_sizes[1]).bytes_sent if self._settings.is_masked else 4 * self._length

    @functools.cached_property
    def grid(self) -> Grid:
        return self._grid(self.noise_multiplier)

    def guarantee_after(self, rounds: int) -> Guarantee | None:
        """It charges every round, even one that a client dropped out of, or that was aborted."""
        if not self._settings.is_private:
            return None
        found = self._account(self.noise_multiplier, rounds)
        public = NOT_COVERED + (SIZES,) * (self._settings.protection == "local_example")
        names = generators.ON_HOST if self._settings.is_masked else generators.USUAL
        found = dataclasses.replace(found, not_covered=public)
        return generators.named(found, self._settings.secure, self._seeded, names)

    def ledger(self, guarantee: Guarantee) -> Ledger:
        if self._settings.protection != "distributed":
            return of_like_steps(guarantee) | ({"kind": "dealt"} if self._dealt else {})
        run = {"delta": guarantee.delta, "sampling_rate": guarantee.sampling_rate, "rounds": guarantee.steps}
        run["failure"] = self._failure
        return {"kind": "skellam", "grid": self.grid, "turns": -(-guarantee.steps // self._rounds_per_pass)} | run

    @functools.cached_property
    def _failure(self) -> float:
        return max(self.layout(size).failure for size in self._cohort_sizes)

    def _share_of_target(self, noise: float) -> float:
        try:
            return self._account(noise, self._settings.rounds).epsilon / float(self._settings.epsilon or 0)
        except TooFewBitsError:
            return 0  # which matters only if no less noise will do

    def _account(self, noise: float, rounds: int) -> Guarantee:
        settings, delta, turns = self._settings, self._delta, -(-rounds // self._rounds_per_pass)
        rate, named = self._cohort_size / self._count, dict[str, Any](holds_against=EVERYONE)
        named["unit"] = "example" if self._dealt else "user"
        if settings.protection == "central":
            if self._dealt:
                course = (1.0, turns) if self._takes_turns else (rate, rounds)
                found = dealing.account(noise, *course, delta, self._takes_turns)
            else:
                found = budget.account(noise, rate, rounds, delta, str(settings.sampling))
            named |= {
                "method": "DP-FedAvg",
                "holds_against": "other users and whoever sees the models, but not the server",
            }
        elif settings.protection == "local_example":
            rate = min(1, settings.batch_size / int(self._sizes.min()))
            found = budget.account(noise, float(rate), turns * settings.local_steps, delta, "fixed")
            named |= {"method": "DP-SGD on the smallest client", "unit": "example"}
        elif settings.protection == "local_user":
            found = budget.account(noise, 1.0, turns, delta, "fixed")
            found = dealing.of_one_example(found, in_turns=True) if self._dealt else found
            named |= {"method": "noising a client's whole update"}
        else:
            found = self._grid(noise).guarantee(turns, delta, rate, rounds, self._failure)
            colluders = self.layout(self._cohort_sizes[0]).colluders
            server = f"an honest-but-curious server, with up to {colluders:,} clients of each cohort on its side"
            named |= {"method": f"{settings.bits}-bit secure sums under Skellam noise", "holds_against": server}
        return dataclasses.replace(found, **named)

    def _grid(self, noise: float) -> Grid:
        honest = min(layout.threshold - layout.colluders for layout in map(self.layout, self._cohort_sizes))
        grid = finest_grid(self._length, int(self._settings.bits or 0), noise, self._cohort_sizes[1], honest)
        return grid._replace(is_dealt=self._dealt)

    def _check_failure(self) -> None:
        chance = self._failure * -(-self._settings.rounds // self._rounds_per_pass)
        if chance > self._delta / 2:
            raise InputError(
                f"The masks fail with a chance of up to {chance:.2g}, which delta={self._delta:g} cannot cover. "
                "Use a larger delta, fewer rounds, or less collusion."
            )

    def _check_masks(self) -> None:
        least, most = self._cohort_sizes
        if self.layout(least).threshold - self.layout(least).colluders < 2:
            raise InputError(f"cohort_size={self._cohort_size} leaves a client alone in its sum. Use a larger cohort.")
        if self._settings.is_private:
            self._grid(0)  # fails now if the updates alone do not fit the bits
        elif 2 ** (int(self._settings.bits or 0) - 1) <= 2 * most:
            raise InputError(f"bits={self._settings.bits} cannot hold the sum of {most:,} updates. Use more bits.")
