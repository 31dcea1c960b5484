"""Predicts each token of a text from those before it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdp.tasks.classification import Classification, loss_cap

_LARGEST_EXPONENT = 700  # that a float can take


@dataclasses.dataclass(frozen=True)
class NextToken(Classification):
    """A classification at each position. A row's loss is the mean over its own tokens.

    Example:
        >>> round(float(NextToken().loss(jnp.zeros((3, 2)), jnp.array([1, 0, -1]))), 2)
        0.69
    """

    label_kind = "tokens"

    def score(self, tally: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
        correct, loss, labelled = tally.sum(axis=1)
        return float(correct / max(labelled, 1)), float(loss / max(labelled, 1))

    def figures(
        self, split: str, loss: float, initial_loss: float | None = None
    ) -> dict[str, float]:
        found = {}
        if initial_loss is not None:
            found[f"initial_{split}_perplexity"] = math.exp(min(initial_loss, _LARGEST_EXPONENT))
        found[f"{split}_perplexity"] = math.exp(min(loss, _LARGEST_EXPONENT))
        return found

    def summary(self, split: str, how: str, figures: Mapping[str, Any]) -> list[str]:
        line = f"{split} perplexity{how}: {figures[f'{split}_perplexity']:.2f}"
        if before := figures.get(f"initial_{split}_perplexity"):
            line += f", from {before:.2f}"
        if not (noise := figures.get("metric_noise")):
            return [line]
        deviation = noise * loss_cap(figures["data"]["num_classes"])
        factor = math.exp(min(2 * deviation, _LARGEST_EXPONENT))
        return [line, f"the noise can move a perplexity by a factor of about {factor:.3g}"]


NEXT_TOKEN = NextToken()
