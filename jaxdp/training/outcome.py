"""What a training run reports, as it goes and at its end."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxdp.accounting.blogs import Claim
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.data.dataset import Split
from jaxdp.models.model import Model
from jaxdp.plan.ledger import Ledger
from jaxdp.training.settings import Settings
from jaxdp.training.step import StepInfo


class Point(NamedTuple):
    """The model on the held-out rows after `step` steps, and the ε spent by then.

    For a regression, `accuracy` is R² and `loss` is the mean squared error.
    """

    step: int
    epsilon: float | None
    accuracy: float
    loss: float


class Progress(NamedTuple):
    step: int
    guarantee: Guarantee | None  # holds up to the next evaluation
    latest: Point  # exact, so only for the owner
    info: StepInfo


@dataclasses.dataclass(frozen=True)
class Outcome:
    settings: Settings
    model: Model
    params: Any
    curve: list[Point]  # with noise, unless the held-out rows are public
    guarantee: Guarantee | None
    claim: Claim | None
    block_sizes: Any
    private: dict[str, Any]  # computed from the training data without noise
    ledger: Ledger | None = None
    samples: Split | None = None  # of a generator
    grid: Mapping[str, Sequence[Any]] | None = None  # of the search that chose this run
    metric_noise: float | None = None  # about the standard deviation of the noise in the last accuracy
    exact_curve: Sequence[Point] = ()  # as private as `private`
