"""What a run has seen so far."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxdp.training.outcome import Point
from jaxdp.training.step import StepInfo


@dataclasses.dataclass
class History:
    curve: list[Point] = dataclasses.field(default_factory=list)  # exact
    noisy_curve: list[Point] = dataclasses.field(default_factory=list)
    _totals: np.ndarray = dataclasses.field(
        default_factory=lambda: np.zeros((0, len(StepInfo._fields)))
    )
    # Left on the device, so that no step waits.
    _recent: list[StepInfo] = dataclasses.field(default_factory=list)

    @property
    def steps(self) -> int:
        return len(self._totals) + len(self._recent)

    def add(self, info: StepInfo) -> None:
        self._recent.append(info)

    def totals(self) -> np.ndarray:
        """A row of `StepInfo` for each step."""
        self._totals, self._recent = np.vstack([self._totals, *jax.device_get(self._recent)]), []
        return self._totals

    def statistics(self) -> dict[str, Any]:
        loss, examples, nonfinite = self.totals().T
        counts = examples - nonfinite
        return {
            "train_loss": [
                total / count if count else None for total, count in zip(loss, counts, strict=True)
            ],
            "batch_sizes": examples.astype(int).tolist(),
            "nonfinite_gradients": int(nonfinite.sum()),
        }
