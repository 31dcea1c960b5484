"""Local DP for an example: each client runs DP-SGD on its own rows, and trusts nobody."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdp.accounting import budget
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.federated.cohorts import Cohorts
from jaxdp.federated.protections.protection import EVERYONE, Gaussian
from jaxdp.gradients.per_example import count_unmasked
from jaxdp.transforms.aggregate import dp_aggregate, mean_over_examples
from jaxdp.transforms.keys import Key


class LocalExample(Gaussian):
    protects_examples = True
    may_be_asynchronous = True
    not_covered = (*Gaussian.not_covered, "each client's number of examples")

    def over_examples(
        self, noise: float, key: Key | None, clipping: str = "example"
    ) -> optax.GradientTransformation:
        """Whether each "example" is clipped or the whole "batch", replacing one moves what is
        noised by 2C.
        """
        private = dp_aggregate(float(self.max_norm), noise, 1, key, secure=self.secure)
        if clipping == "batch":
            as_one_row = optax.stateless(
                lambda mean, _: jax.tree.map(lambda leaf: leaf[None], mean)
            )
            return optax.chain(mean_over_examples(), as_one_row, private)

        def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            total, state = private.update(grads, state)
            size = jnp.maximum(count_unmasked(grads), 1)  # public here
            return optax.tree.scale(1 / size, total), state

        return optax.GradientTransformation(private.init, update)

    def account(self, cohorts: Cohorts, noise: float, rounds: int, delta: float) -> Guarantee:
        rate = min(1.0, cohorts.batch_size / int(cohorts.sizes.min()))
        found = budget.account(
            noise, rate, cohorts.turns(rounds) * cohorts.local_steps, delta, "fixed"
        )
        return dataclasses.replace(
            found, method="DP-SGD on the smallest client", holds_against=EVERYONE
        )
