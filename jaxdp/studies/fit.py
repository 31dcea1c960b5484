"""How well a model fits each example, which is what the attacks read."""

import dataclasses
from typing import Any

from jaxdp.models.model import Model
from jaxdp.tasks.task import Fit


@dataclasses.dataclass(frozen=True)
class FitOf:
    """A statistic for `measure`. Equal models share its compilation."""

    model: Model

    def __call__(self, params: Any, example: Any, *frozen: Any) -> Fit:
        inputs, labels = example
        return self.model.task.fit(self.model.logits(params, inputs, *frozen), labels)
