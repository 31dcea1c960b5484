"""An (ε, δ) guarantee, together with everything that it is conditional on."""

import dataclasses
import decimal
import math

# For each sampler: its neighbouring relation, and how a paper would name the two.
SAMPLINGS = {
    "poisson": ("add_or_remove", "adding or removing one example", "Poisson sampling"),
    "fixed": ("replace_one", "replacing one example", "fixed-size batches drawn afresh"),
    "shuffle": ("zero_out", "replacing one example by a blank", "shuffled epochs, with no amplification,"),
}


@dataclasses.dataclass(frozen=True)
class Guarantee:
    """An upper bound on a run's privacy loss. Prints as a sentence fit for a paper."""

    epsilon: float
    delta: float
    noise_multiplier: float
    sampling: str
    sampling_rate: float
    steps: int
    unit: str
    neighbouring: str
    accountant: str
    not_covered: tuple[str, ...] = ("the number of training examples", "evaluation data", "hyperparameter tuning")

    def __str__(self) -> str:
        _, neighbours, sampler = SAMPLINGS[self.sampling]
        return (
            f"({round_up(self.epsilon)}, {round_up(self.delta)})-differential privacy for {neighbours}: "
            f"{self.steps:,} steps of DP-SGD with {sampler} at rate {self.sampling_rate:.6g} and noise multiplier "
            f"{self.noise_multiplier:.6g}, by the {self.accountant.upper()} accountant. "
            f"Not covered: {'; '.join(self.not_covered)}."
        )


def round_up(value: float, digits: int = 4) -> str:
    """`value` in print. Rounding to nearest could state a smaller ε than the true one."""
    return _rounded(value, digits, decimal.ROUND_CEILING)


def round_down(value: float, digits: int = 4) -> str:
    """A lower bound, or a limit to stay under, in print."""
    return _rounded(value, digits, decimal.ROUND_FLOOR)


def _rounded(value: float, digits: int, direction: str) -> str:
    if not math.isfinite(value):
        return str(value)
    return f"{float(decimal.Context(digits, direction).create_decimal(repr(float(value)))):.{max(digits, 6)}g}"
