"""The settings of a training run, and each model's defaults."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

from jaxdp.errors import InputError, require_positive


class Recipe(NamedTuple):
    batch_size: int
    epochs: float
    optimizer: str
    learning_rate: float


USUAL_NORM = 0.1
# For ε = 3 and that clip norm. docs/results.md says what each was tuned on.
_PRIVATE = {
    "linear": Recipe(2048, 40, "sgd", 4.0),
    "mlp": Recipe(2048, 40, "sgd", 2.0),
    "cnn": Recipe(2048, 40, "sgd", 4.0),
    "deep_cnn": Recipe(1024, 20, "adam", 1e-2),
    "resnet": Recipe(1024, 20, "adam", 3e-2),
    "lstm": Recipe(256, 10, "adam", 1e-2),
    "tied_lstm": Recipe(256, 10, "adam", 1e-2),
    "gpt": Recipe(256, 10, "adam", 1e-2),
    "pretrained": Recipe(64, 2, "adam", 5e-4),
    "lora": Recipe(64, 2, "adam", 3e-3),
}
_ADAM_TUNING_STEPS = 80
_ORDINARY = Recipe(128, 20, "adam", 3e-3)
_FINE_TUNING = {"pretrained": Recipe(8, 2, "adam", 1e-4), "lora": Recipe(8, 2, "adam", 1e-3)}

_CLAIM, _BLOCKS = ("epsilon", "delta", "max_norm"), ("block_size", "padded_blocks")
_NOISE = ("noise_multiplier", "sampling", "clip_rule", "clip_quantile")
SCHEDULES = ("noise_schedule", "batch_schedule", "norm_schedule")
# Each mechanism, and the settings that it reads.
MECHANISMS = {
    "dpsgd": (*_CLAIM, *_NOISE, *SCHEDULES, "noise_decay"),
    "dpftrl": (*_CLAIM, *_NOISE, "bands", "buffers", "norm_schedule"),
    "none": (),
    "blogs": _CLAIM + _BLOCKS,
    "blogs_gaussian": _CLAIM + _NOISE + _BLOCKS,
}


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
    clip_rule: str | None = None
    clip_quantile: float | None = None
    noise_schedule: tuple[float, ...] | None = None
    batch_schedule: tuple[float, ...] | None = None
    norm_schedule: tuple[float, ...] | None = None
    noise_decay: float | None = None
    bands: int | None = None
    buffers: int | None = None
    block_size: int | None = None
    padded_blocks: bool = False
    batch_size: int | None = None
    microbatch_size: int | None = None
    epochs: float | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    schedule: str = "cooldown"
    lora_rank: int | None = None
    dtype: str = "float32"
    users: str | None = None
    rows_per_user: int | None = None

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        for name in itertools.chain(*MECHANISMS.values()):
            if name in given and name not in MECHANISMS[self.mechanism]:
                raise InputError(
                    f"{name}={given[name]} has no effect with mechanism={self.mechanism}. Drop one of them."
                )
        if "epsilon" in given and (other := self._sets_epsilon) in given:
            raise InputError(f"epsilon={self.epsilon} and {other}={given[other]} each fix the other. Give one.")
        if "lora_rank" in given and not self.is_pretrained:
            raise InputError(f"lora_rank={self.lora_rank} needs a pretrained model to adapt. Give model=hf:NAME.")
        if "rows_per_user" in given and "users" not in given:
            raise InputError(f"rows_per_user={self.rows_per_user} needs each row's user. Give users=NAME.")
        if "noise_decay" in given:
            if not 0.5 <= given["noise_decay"] < 1:
                raise InputError(f"noise_decay={self.noise_decay} is out of range. Use 0.5 up to 1, such as 0.8.")
            for name in (*SCHEDULES, "noise_multiplier", "sampling"):
                if given.get(name, "poisson") != "poisson":
                    raise InputError(f"noise_decay={self.noise_decay} cannot take {name}={given[name]}. Drop one.")
        require_positive(**{name: value for name, value in given.items() if isinstance(value, int | float)})

    @property
    def is_private(self) -> bool:
        return "noise_multiplier" in MECHANISMS[self.mechanism]

    @property
    def is_pretrained(self) -> bool:
        return str(self.model).startswith("hf:")

    @property
    def _sets_epsilon(self) -> str:
        return "noise_multiplier" if self.is_private else "block_size"

    def resolve(self, num_examples: int, is_text: bool) -> "Settings":
        """These settings with the defaults filled in, from public facts alone."""
        model = self.model or ("gpt" if is_text else "linear")
        kind = "lora" if self.lora_rank else "pretrained" if self.is_pretrained else model
        recipe = (_PRIVATE if self.is_private else _FINE_TUNING).get(kind, _ORDINARY)
        if self.optimizer not in (None, recipe.optimizer) and self.learning_rate is None:
            raise InputError(f"optimizer={self.optimizer} has no default rate for this model. Give learning_rate=RATE.")
        defaults: dict[str, Any] = recipe._asdict() | {"model": model}
        defaults["batch_size"] = min(recipe.batch_size, max(1, num_examples // 4))
        defaults["rows_per_user"] = 16 if self.users else None
        if self.mechanism != "none":
            defaults |= {"max_norm": USUAL_NORM, "epsilon": None if getattr(self, self._sets_epsilon) else 3.0}
        if self.is_private:
            defaults["sampling"] = "shuffle" if self.buffers else "poisson"
        if self.is_private and recipe.optimizer == "adam":
            # Under noise Adam walks at random, so a longer run needs shorter steps to stray no further.
            steps = (self.epochs or recipe.epochs) * num_examples / (self.batch_size or defaults["batch_size"])
            defaults["learning_rate"] /= math.sqrt(max(1, steps / _ADAM_TUNING_STEPS))
        return dataclasses.replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})
