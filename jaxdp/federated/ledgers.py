"""Each asynchronous client's budget, and what it has spent."""

import bisect
import dataclasses

import numpy as np

from jaxdp.accounting import budget, generators
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.federated.protections.protection import EVERYONE
from jaxdp.federated.settings import Federation
from jaxdp.plan.ledger import Ledger, of_like_steps

_MOST_SIZES = 8  # each one takes seconds to account for


class Ledgers:
    """All clients share one noise multiplier, at which the largest one's budget lasts for `rounds`
    messages.

    A smaller client's examples are drawn more often, so its budget ends sooner.
    """

    def __init__(self, settings: Federation, sizes: np.ndarray, seeded: bool) -> None:
        self.sent, self.allowed = np.zeros(len(sizes), int), np.full(len(sizes), settings.rounds)
        self.noise_multiplier, self._is_private, self._seeded = 0.0, settings.is_private, seeded
        self._secure, self._not_covered = settings.secure, settings.build_protection().not_covered
        if not settings.is_private:
            return
        # A client is charged as the next smaller of a few sizes, which can only overstate its ε.
        known = np.unique(
            np.quantile(np.unique(sizes), np.linspace(0, 1, _MOST_SIZES), method="nearest")
        )
        self._rates = np.minimum(
            1, settings.batch_size / known[np.searchsorted(known, sizes, "right") - 1]
        )
        self._delta = budget.choose_delta(settings.delta, int(sizes.sum()))
        run: dict = {
            "sampling_rate": self._rates.min(),
            "steps": settings.rounds,
            "delta": self._delta,
        }
        target = settings.target_epsilon
        self.noise_multiplier = settings.noise_multiplier or budget.calibrate_noise(
            epsilon=target, sampling="fixed", **run
        )
        budget.require_noise(self.noise_multiplier)
        for rate in np.unique(self._rates)[1:] if settings.epsilon else ():
            self.allowed[self._rates == rate] = bisect.bisect_right(
                range(1, settings.rounds + 1),
                target,
                key=lambda steps: self._account(rate, steps).epsilon,
            )

    def guarantee(self, client: int | None = None) -> Guarantee | None:
        """For one client's examples, or else the weakest of all.

        It charges each message sent, even a lost one.
        """
        return self._weakest(self.sent, slice(None) if client is None else [client])

    def planned_guarantee(self) -> Guarantee | None:
        """The weakest, once every client has sent all that it may."""
        return self._weakest(self.allowed, slice(None))

    def ledger(self, guarantee: Guarantee) -> Ledger:
        """The weakest client's.

        Its curve also bounds the others' only if none had a higher rate or more messages.
        """
        is_weakest_throughout = (
            guarantee.steps == self.sent.max() and guarantee.sampling_rate == self._rates.max()
        )
        return of_like_steps(guarantee) | (
            {} if is_weakest_throughout else {"kind": "weakest_client"}
        )

    def _weakest(self, messages: np.ndarray, clients: slice | list[int]) -> Guarantee | None:
        if not self._is_private:
            return None
        rates, sent = self._rates[clients], messages[clients]
        spent = (self._account(rate, sent[rates == rate].max()) for rate in np.unique(rates))
        weakest = max(spent, key=lambda found: found.epsilon)
        found = dataclasses.replace(
            weakest,
            method="a client's DP-SGD",
            holds_against=EVERYONE,
            not_covered=self._not_covered,
        )
        return generators.named(found, self._secure, self._seeded)

    def _account(self, rate: float, steps: int) -> Guarantee:
        return budget.account(self.noise_multiplier, float(rate), int(steps), self._delta, "fixed")
