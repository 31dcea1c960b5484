"""The progress bar, on standard error."""

import sys
from typing import TYPE_CHECKING

from tqdm import tqdm

from jaxdp.accounting.guarantee import round_up

if TYPE_CHECKING:
    from jaxdp.training.run import Progress


class ProgressBar(tqdm):
    """Shows the steps done, a bound on the ε spent, and the latest accuracy."""

    def __init__(self, steps: int, split: str) -> None:
        # A log file gets a line now and then, not a redraw ten times a second.
        super().__init__(total=steps, unit="step", file=sys.stderr, mininterval=0.2 if sys.stderr.isatty() else 15)
        self._split = split

    def show(self, progress: "Progress") -> None:
        status = f"{self._split} accuracy {progress.latest.accuracy:.1%}"
        if guarantee := progress.guarantee:
            status = f"ε ≤ {round_up(guarantee.epsilon, 3)} at δ = {round_up(guarantee.delta)}, {status}"
        self.set_postfix_str(status, refresh=False)
        self.update(progress.step - self.n)
