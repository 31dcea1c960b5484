"""The settings of `jaxdp audit`, beyond those of training."""

import dataclasses

from jaxdp.options import check_options, option

COMMAND_TRIALS = 40  # enough to refute ε = 1
NEIGHBOURINGS = ("add_or_remove", "zero_out")


@dataclasses.dataclass(frozen=True)
class Trials:
    """Auditing a mechanism

    The settings of `audit_mechanism`. Each is a flag of `jaxdp audit`.

    Example:
        >>> Trials(trials=1000).steps
        1
    """

    trials: int = option(
        f"Runs for each test, with and without its canary; {COMMAND_TRIALS} for --command.", 100_000
    )
    steps: int = option("Updates in each trial, all of which the claim covers.", 1)
    tensor_size: int = option("The elements to update: one tensor, or three for --transform.", 1024)
    transform: str | None = option(
        "FILE.py:NAME of your own optax transform, whose claim is --epsilon.", None
    )
    neighbouring: str = option(
        "zero_out takes the batch's size as public.", "add_or_remove", NEIGHBOURINGS
    )


@dataclasses.dataclass(frozen=True)
class OneRun:
    """Auditing one training run

    The settings of `RunAudit`. Each is a flag of `jaxdp audit`.

    Example:
        >>> OneRun("input", num_canaries=500).test
        'steinke'
    """

    canaries: str = option(
        "In place of trials, train once with these canaries. Training flags need this. "
        "With --data: gradient.",
        "gradient",
        ("gradient", "input"),
    )
    num_canaries: int | None = option(
        "Default: 20,000 gradient canaries, or up to 1,000 for inputs and for text.", None
    )
    num_guesses: int | None = option(
        "Fixed before the run. Default: a fortieth of the canaries, and at least 100.", None
    )
    test: str = option("fdp is tighter, and needs a full batch.", "steinke", ("steinke", "fdp"))

    def __post_init__(self) -> None:
        check_options(self, vars(self))
