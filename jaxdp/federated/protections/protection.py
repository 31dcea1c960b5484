"""What every protection provides, and the protection that hides nothing."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxdp.accounting import generators
from jaxdp.accounting.guarantee import EVALUATION, TUNING, Guarantee
from jaxdp.federated.cohorts import Cohorts
from jaxdp.gradients.analysis import Loss
from jaxdp.plan.ledger import Ledger, of_like_steps
from jaxdp.transforms.aggregate import mean_over_examples
from jaxdp.transforms.keys import Key

EVERYONE = "everyone, the server included"
CLIENT_COUNT = "the number of clients"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Protection:
    """A trust model. This base class hides nothing.

    A subclass's fields are the settings that it reads, with their defaults. The other protections'
    settings are refused with it. `noise` is always the noise multiplier.

    Attributes:
        adds_noise: whether it gives a guarantee, and so has `account`.
        trusts_server: whether the server sees the updates without their noise.
        protects_examples: whether each client runs DP-SGD, so that ε is for one of its examples.
        sums_factored: whether `factored_sum` can stand in for a round with one local step.
        may_be_asynchronous: whether it needs no rounds.
        generator_names: those of its noise's generators, for the statement.
        not_covered: what its guarantee leaves out.
    """

    adds_noise: ClassVar[bool] = False
    trusts_server: ClassVar[bool] = False
    protects_examples: ClassVar[bool] = False
    sums_factored: ClassVar[bool] = True
    may_be_asynchronous: ClassVar[bool] = True
    generator_names: ClassVar[Any] = generators.USUAL
    not_covered: ClassVar[tuple[str, ...]] = (CLIENT_COUNT, EVALUATION, TUNING)

    secure: bool = True

    def over_examples(
        self, noise: float, key: Key | None, clipping: str = "example"
    ) -> optax.GradientTransformation:
        """Returns what turns the per-example gradients of a client's batch into one gradient."""
        return mean_over_examples()

    def message(self, update: Any, noise: float, key: jax.Array) -> Any:
        """Returns what a client sends for its update, before any masks."""
        return update

    def factored_sum(self, loss: Loss, params: Any, batch: Any, mask: jax.Array) -> Any:
        """Returns the sum of many clients' messages, without forming each.

        The first axis is the client's.
        """
        shares = mask / jnp.maximum(mask.sum(axis=1, keepdims=True), 1)
        rows, weights = jax.tree.map(
            lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), (batch, shares)
        )
        return jax.grad(lambda params: (jax.vmap(loss, (None, 0))(params, rows) * weights).sum())(
            params
        )

    def at_server(self, noise: float, key: Key | None) -> optax.GradientTransformation:
        """Returns what the server does to a round's sum."""
        return optax.identity()

    def check(self, cohorts: Cohorts, delta: float | None) -> None:
        """Refuses a run that it cannot protect."""

    def bytes_sent(self, cohorts: Cohorts) -> int:
        """Returns the most that a client uploads in a round."""
        return 4 * cohorts.num_weights

    def account(self, cohorts: Cohorts, noise: float, rounds: int, delta: float) -> Guarantee:
        """Returns the guarantee after `rounds`, with its method and whom it holds against."""
        raise NotImplementedError(f"{type(self).__name__} adds no noise.")

    def ledger(self, cohorts: Cohorts, noise: float, guarantee: Guarantee) -> Ledger:
        """Returns what `guarantee` can be worked out from again."""
        return of_like_steps(guarantee) | ({"kind": "dealt"} if cohorts.is_dealt else {})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gaussian(Protection):
    """What the protections with Gaussian noise have in common."""

    adds_noise = True
    sums_factored: ClassVar[bool] = False
    may_be_asynchronous: ClassVar[bool] = False

    epsilon: float | None = None
    delta: float | None = None
    noise_multiplier: float | None = None
    max_norm: float = 0.1


def as_one_example(aggregate: optax.GradientTransformation, update: Any) -> Any:
    """Applies an aggregate to a whole update, as if that were one example's gradient."""
    return aggregate.update(jax.tree.map(lambda leaf: leaf[None], update), aggregate.init(update))[
        0
    ]
