"""How well a model fits each example, which is what the attacks read."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdp import attacks
from jaxdp.models.model import Model


class Fit(NamedTuple):
    """How a model fits each example. For text, these are over the row's tokens."""

    log_odds: Any
    loss: Any
    predicted: Any
    correct: Any
    labelled: Any


@dataclasses.dataclass(frozen=True)
class FitOf:
    """A statistic for `measure`. Equal models share its compilation."""

    model: Model

    def __call__(self, params: Any, example: Any, *frozen: Any) -> Fit:
        inputs, labels = example
        logits, counted = self.model.logits(params, inputs, *frozen), labels >= 0
        if self.model.scale:  # the log of an error is about as normal as a class's log odds
            error = jnp.abs(logits[0] - labels)
            return Fit(-jnp.log(error / self.model.scale[1] + 1e-6), jnp.square(error), logits[0], 0, 1)
        odds, predicted = attacks.log_odds(logits, jnp.maximum(labels, 0)), logits.argmax(axis=-1)
        # The training loss rounds to 0 when the model is sure, and ties would weaken the loss threshold.
        odds, loss = (x.sum(where=counted) / jnp.maximum(counted.sum(), 1) for x in (odds, jax.nn.softplus(-odds)))
        return Fit(odds, loss, predicted, (predicted == labels).sum(), counted.sum())
