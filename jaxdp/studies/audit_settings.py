"""The settings of `jaxdp audit`, beyond those of training."""

import dataclasses

CANARIES = ("gradient", "input")
ONE_RUN_TESTS = ("steinke", "fdp")
COMMAND_TRIALS = 40  # enough to refute ε = 1
NEIGHBOURINGS = ("add_or_remove", "zero_out")


@dataclasses.dataclass(frozen=True)
class Trials:
    """An audit of the mechanism alone, apart from any model."""

    trials: int = 100_000
    steps: int = 1
    tensor_size: int = 1024
    transform: str | None = None
    neighbouring: str = "add_or_remove"


@dataclasses.dataclass(frozen=True)
class OneRun:
    """An audit of one training run, with canaries among its data."""

    canaries: str = "gradient"
    num_canaries: int | None = None
    num_guesses: int | None = None
    test: str = "steinke"
