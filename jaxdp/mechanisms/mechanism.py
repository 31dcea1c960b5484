"""What every mechanism provides, and the mechanism that protects nothing."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import optax

from jaxdp.accounting.blogs import Claim
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.plan.plan import Plan
from jaxdp.transforms.aggregate import mean_over_examples
from jaxdp.transforms.keys import Key


class RunSize(NamedTuple):
    """The public facts that a plan is made from."""

    num_examples: int
    batch_size: int
    epochs: float
    unit: str = "example"
    noisy_count: bool = False
    secure: bool = True
    key: Key | None = None


class PlannedRun(NamedTuple):
    """What is known of a run once it is planned."""

    steps: int
    num_examples: int
    # The guarantee of its noise, at its end. Working it out takes time.
    guarantee: Callable[[], Guarantee | None]
    key: Key | None = None


class Stage(NamedTuple):
    """What a mechanism does to the mean gradient, before the optimizer gets it."""

    transform: optax.GradientTransformation
    claim: Claim | None = None  # an ε that someone claims for it, and that is no guarantee
    block_sizes: Any = None  # of a shuffle


@dataclasses.dataclass(frozen=True)
class Mechanism:
    """A way to protect training. This base class protects nothing.

    A subclass's fields are the settings that it reads, under their flags' names. The other
    mechanisms' settings are refused with it.

    Attributes:
        adds_noise: whether it has a plan, and so a guarantee.
        clips_examples: whether it clips each example's gradient, and so takes DP-SGD's defaults.
        fixes_epsilon: the setting that a user may give in place of `epsilon`, if it has an ε.
    """

    adds_noise: ClassVar[bool] = False
    clips_examples: ClassVar[bool] = False
    fixes_epsilon: ClassVar[str | None] = None

    def plan(self, size: RunSize) -> Plan | None:
        """Returns the plan that draws, clips and noises the batches, or None for plain batches."""
        return None

    def accumulator(self, batch_size: int) -> Callable[..., Any] | None:
        """Returns what stands for `Plan.accumulate` without a plan, or None for the plain mean."""
        return None

    def stage(self, params: Any, run: PlannedRun) -> Stage | None:
        """Returns what follows the aggregate, if anything does. `params` may be shapes alone.

        After a plan's noise, a stage costs no privacy, provided that it reads no training data.
        """
        return None

    def audited_aggregate(
        self, steps: int, sampling_rate: float, batch_size: int
    ) -> tuple[optax.GradientTransformation, Guarantee | None]:
        """Returns the aggregate alone, and its guarantee, for an audit that makes its own
        batches.
        """
        return mean_over_examples(), None
