"""The settings of a training run, and each model's defaults."""

import dataclasses
import math
from typing import Any, NamedTuple

from jaxdp.errors import InputError, require_positive


class Recipe(NamedTuple):
    batch_size: int
    epochs: float
    optimizer: str
    learning_rate: float


# For ε = 3 and a clip norm of 0.1. docs/results.md says what each was tuned on.
_PRIVATE = {
    "linear": Recipe(2048, 40, "sgd", 4.0),
    "mlp": Recipe(2048, 40, "sgd", 2.0),
    "cnn": Recipe(2048, 40, "sgd", 4.0),
    "deep_cnn": Recipe(1024, 20, "adam", 1e-2),
    "resnet": Recipe(1024, 20, "adam", 3e-2),
    "gpt": Recipe(256, 10, "adam", 1e-2),
}
_ADAM_TUNING_STEPS = 80
_ORDINARY = Recipe(128, 20, "adam", 3e-3)
_PRIVACY_SETTINGS = ("epsilon", "delta", "noise_multiplier", "max_norm", "sampling", "microbatch_size")


@dataclasses.dataclass(frozen=True)
class Settings:
    """What to train and how. Whatever is None takes its default in `resolve`."""

    model: str | None = None
    mechanism: str = "dpsgd"
    epsilon: float | None = None
    delta: float | None = None
    noise_multiplier: float | None = None
    max_norm: float | None = None
    sampling: str | None = None
    batch_size: int | None = None
    microbatch_size: int | None = None
    epochs: float | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    schedule: str = "cooldown"

    def __post_init__(self) -> None:
        if self.epsilon is not None and self.noise_multiplier is not None:
            raise InputError(
                f"epsilon={self.epsilon} and noise_multiplier={self.noise_multiplier} each fix the other. Give one."
            )
        for name in _PRIVACY_SETTINGS:
            if self.mechanism == "none" and getattr(self, name) is not None:
                raise InputError(f"{name}={getattr(self, name)} has no effect with mechanism=none. Drop one of them.")
        require_positive(**{name: value for name, value in vars(self).items() if isinstance(value, int | float)})

    def resolve(self, num_examples: int, is_text: bool) -> "Settings":
        """These settings with the defaults filled in, from public facts alone."""
        model = self.model or ("gpt" if is_text else "linear")
        private = self.mechanism == "dpsgd"
        recipe = _PRIVATE.get(model, _ORDINARY) if private else _ORDINARY
        if self.optimizer not in (None, recipe.optimizer) and self.learning_rate is None:
            raise InputError(f"optimizer={self.optimizer} has no default rate for this model. Give learning_rate=RATE.")
        defaults: dict[str, Any] = recipe._asdict() | {"model": model}
        defaults["batch_size"] = min(recipe.batch_size, max(1, num_examples // 4))
        if private:
            defaults |= {"max_norm": 0.1, "sampling": "poisson", "epsilon": None if self.noise_multiplier else 3.0}
        if private and recipe.optimizer == "adam":
            # Under noise Adam walks at random, so a longer run needs shorter steps to stray no further.
            steps = (self.epochs or recipe.epochs) * num_examples / (self.batch_size or defaults["batch_size"])
            defaults["learning_rate"] /= math.sqrt(max(1, steps / _ADAM_TUNING_STEPS))
        return dataclasses.replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})
