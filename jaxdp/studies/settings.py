"""The settings of `jaxdp score` and `jaxdp defend`, beyond those of training."""

import dataclasses

from jaxdp.options import option

# Each way to turn an example's scores over a run into one, and the field of TrackedGNQ that holds
# it.
AGGREGATIONS = {"sum": "totals", "max": "maxima", "log_sum": "log_totals"}


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Scores"""

    ridge: float = option("GNQ's λ.", 1e-2)
    aggregation: str = option(
        "How an example's scores over the run become one. log_sum adds up log(1 + GNQ).",
        "sum",
        AGGREGATIONS,
    )


@dataclasses.dataclass(frozen=True)
class Defence:
    """The defence"""

    fraction: float = option("The share of the training examples, or users, to drop.", 0.1)
    rounds: int = option("Drop that share in this many parts, training again after each.", 1)
    balance_classes: bool = option("Drop the same share of every class.", False)
    num_shadows: int = option(
        "Shadow models for LiRA and RMIA. Each repeats the whole defence. "
        "0 leaves only the loss threshold.",
        16,
    )
