"""Local DP for a user: each client clips and noises its whole update, and trusts nobody."""

import dataclasses
from typing import Any

import jax

from jaxdp.accounting import budget, dealing
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.federated.cohorts import Cohorts
from jaxdp.federated.protections.protection import EVERYONE, Gaussian, as_one_example
from jaxdp.transforms.aggregate import dp_aggregate


class LocalUser(Gaussian):
    def message(self, update: Any, noise: float, key: jax.Array) -> Any:
        return as_one_example(
            dp_aggregate(float(self.max_norm), noise, 1, key, secure=self.secure), update
        )

    def account(self, cohorts: Cohorts, noise: float, rounds: int, delta: float) -> Guarantee:
        found = budget.account(noise, 1.0, cohorts.turns(rounds), delta, "fixed")
        if cohorts.is_dealt:
            found = dealing.of_one_example(found, in_turns=True)
        return dataclasses.replace(
            found, method="noising a client's whole update", holds_against=EVERYONE
        )
