"""The settings of `jaxdp score` and `jaxdp defend`, beyond those of training."""

import dataclasses

# Each way to turn an example's scores over a run into one, and the field of TrackedGNQ that holds it.
AGGREGATIONS = {"sum": "totals", "max": "maxima", "log_sum": "log_totals"}


@dataclasses.dataclass(frozen=True)
class Scoring:
    ridge: float = 1e-2
    aggregation: str = "sum"


@dataclasses.dataclass(frozen=True)
class Defence:
    fraction: float = 0.1
    rounds: int = 1
    balance_classes: bool = False
    num_shadows: int = 16
