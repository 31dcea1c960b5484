"""The settings of a training run, and each model's defaults."""

import dataclasses
import itertools
import math
from typing import Any, ClassVar, NamedTuple

from jaxdp.accounting.schedule import SCHEDULES
from jaxdp.errors import InputError, require_count, require_positive, require_share
from jaxdp.user_code import names_code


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
    "norm_cnn": Recipe(1024, 20, "sgd", 4.0),
    "deep_cnn": Recipe(1024, 20, "adam", 1e-2),
    "resnet": Recipe(1024, 20, "adam", 3e-2),
    **dict.fromkeys(("resnet18", "wide_resnet", "wide_resnet40"), Recipe(1024, 20, "sgd", 4.0)),
    "scatternet": Recipe(4096, 20, "sgd", 4.0),
    "gan": Recipe(512, 60, "adam", 3e-3),
    "lstm": Recipe(256, 10, "adam", 1e-2),
    "tied_lstm": Recipe(256, 10, "adam", 1e-2),
    "gpt": Recipe(256, 10, "adam", 1e-2),
    "pretrained": Recipe(64, 2, "adam", 5e-4),
    "lora": Recipe(64, 2, "adam", 3e-3),
    "custom": Recipe(1024, 20, "adam", 1e-2),
}
# A table's features are each seen seldom, so they take longer steps than pixels do.
_TABLE, _TABLE_NORM = Recipe(1024, 20, "adam", 3e-2), 1.0
_ADAM_TUNING_STEPS = 80
_ORDINARY = Recipe(128, 20, "adam", 3e-3)
_NOT_PRIVATE = {"pretrained": Recipe(8, 2, "adam", 1e-4), "lora": Recipe(8, 2, "adam", 1e-3), "gan": _PRIVATE["gan"]}

AUGMENTATIONS = ("shift", "flip")
_GAN_ONLY = ("discriminator_steps", "fake_batch_size", "label_prior", "num_samples")
_NOT_FOR_GAN = (
    "users",
    "augment",
    "features",
    "whiten",
    "ema_decay",
    "microbatch_size",
    "max_memory",
    "two_passes",
    "noise_decay",
)

_CLAIM, _BLOCKS = ("epsilon", "delta", "max_norm"), ("block_size", "padded_blocks")
_NOISE = (
    "noise_multiplier",
    "sampling",
    "clip_rule",
    "clip_quantile",
    "statistics_share",
    "private_evaluation",
    "two_passes",
)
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

    USUAL_EPSILON: ClassVar[float] = 3.0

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
    scan_layers: bool = False
    remat: bool = False
    two_passes: bool = False
    max_memory: float | None = None
    users: str | None = None
    rows_per_user: int | None = None
    features: str | None = None
    whiten: bool | None = None
    statistics_share: float | None = None
    private_evaluation: bool | None = None
    secure: bool = True
    augment: str | None = None
    views: int | None = None
    ema_decay: float | None = None
    discriminator_steps: int | None = None
    fake_batch_size: int | None = None
    label_prior: tuple[float, ...] | None = None
    num_samples: int | None = None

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
        if "max_memory" in given and "microbatch_size" in given:
            raise InputError(
                f"max_memory={self.max_memory} would choose microbatch_size={self.microbatch_size}. Give one."
            )
        if "rows_per_user" in given and "users" not in given:
            raise InputError(f"rows_per_user={self.rows_per_user} needs each row's user. Give users=NAME.")
        if "noise_decay" in given:
            if not 0.5 <= given["noise_decay"] < 1:
                raise InputError(f"noise_decay={self.noise_decay} is out of range. Use 0.5 up to 1, such as 0.8.")
            for name in (*SCHEDULES, "noise_multiplier", "sampling"):
                if given.get(name, "poisson") != "poisson":
                    raise InputError(f"noise_decay={self.noise_decay} cannot take {name}={given[name]}. Drop one.")
        require_positive(**{name: value for name, value in given.items() if isinstance(value, int | float)})
        self._check_recipe(given)

    def _check_recipe(self, given: dict[str, Any]) -> None:
        require_share(**{name: given[name] for name in ("ema_decay", "statistics_share") if name in given})
        require_count(10, num_samples=given.get("num_samples", 10))
        if not set(self.augmentations) <= set(AUGMENTATIONS) or self.augment == "":
            raise InputError(f"augment={self.augment} is unknown. Use shift, flip, or shift,flip.")
        if self.features == "":
            raise InputError("features= names no folder. Give that of a run on public data, or drop it.")
        if "views" in given and not self.augment:
            raise InputError(f"views={self.views} would all be alike. Give augment=shift.")
        if "features" in given and self.model not in (None, "linear", "mlp"):
            raise InputError(f"features={self.features} takes a plain head. Use model=linear or model=mlp.")
        if self.optimizer == "corrected_adam" and (not self.is_private or self.noise_decay):
            raise InputError("optimizer=corrected_adam needs noise that is planned beforehand. Use optimizer=adam.")
        for name in _NOT_FOR_GAN if self.model == "gan" else _GAN_ONLY:
            if name in given:
                raise InputError(
                    f"{name}={given[name]} is {'not' if self.model == 'gan' else 'only'} for model=gan. Drop it."
                )
        adapts = "adaptive" in str(self.clip_rule).lower()  # the fakes would vote on the norm too
        if self.model == "gan" and (
            self.shuffles or adapts or self.dtype != "float32" or self.scan_layers or self.remat
        ):
            raise InputError("model=gan takes no shuffle, adaptive norm, scan, remat or other dtype. Drop that flag.")

    @property
    def augmentations(self) -> list[str]:
        return [name.strip().lower() for name in self.augment.split(",")] if self.augment else []

    @property
    def shuffles(self) -> bool:
        return self.mechanism.startswith("blogs")

    @property
    def is_private(self) -> bool:
        return "noise_multiplier" in MECHANISMS[self.mechanism]

    @property
    def is_pretrained(self) -> bool:
        return str(self.model).startswith("hf:")

    @property
    def usual_sampling(self) -> str:
        return self.sampling or ("shuffle" if self.buffers else "poisson")

    @property
    def brought_in(self) -> tuple[str, ...]:
        """What the model holds before training, which no ε covers."""
        pretrained = ("the data that the model was pretrained on",) * bool(self.is_pretrained or self.features)
        return pretrained + ("whatever the model's own code holds or reads",) * names_code(self.model)

    @property
    def _sets_epsilon(self) -> str:
        return "noise_multiplier" if self.is_private else "block_size"

    @property
    def _usually_whitens(self) -> bool:
        return self.model == "scatternet" or bool(self.features)

    def with_usual_statistics(self, estimates_scale: bool = False) -> "Settings":
        """For a run with a ledger, which can charge for them."""
        whiten = self._usually_whitens if self.whiten is None else self.whiten
        is_charged = self.is_private and (whiten or estimates_scale)
        if self.statistics_share and not is_charged and not self.private_evaluation:
            raise InputError(f"statistics_share={self.statistics_share} has nothing to pay for. Give whiten=true.")
        return dataclasses.replace(
            self, whiten=whiten, statistics_share=self.statistics_share or (0.1 if is_charged else None)
        )

    def resolve(self, num_examples: int, is_text: bool, is_table: bool = False) -> "Settings":
        """These settings with the defaults filled in, from public facts alone."""
        model = self.model or ("gpt" if is_text else "linear")
        kind = "lora" if self.lora_rank else "pretrained" if self.is_pretrained else model
        kind = "custom" if names_code(model) else kind
        recipe = (_PRIVATE if self.is_private else _NOT_PRIVATE).get(kind, _ORDINARY)
        if is_table:
            recipe = _TABLE if self.is_private else _ORDINARY._replace(learning_rate=_TABLE.learning_rate)
        if (self.optimizer or recipe.optimizer) != recipe.optimizer and self.learning_rate is None:
            raise InputError(f"optimizer={self.optimizer} has no default rate for this model. Give learning_rate=RATE.")
        defaults: dict[str, Any] = recipe._asdict() | {"model": model}
        defaults["batch_size"] = min(recipe.batch_size, max(1, num_examples // 4))
        defaults["rows_per_user"] = 16 if self.users else None
        defaults["views"] = 4 if self.augment else None
        if model == "gan":
            fakes = self.batch_size or defaults["batch_size"]
            defaults |= {"discriminator_steps": 1, "fake_batch_size": fakes, "num_samples": max(num_examples, 10)}
        if self.mechanism != "none":
            target = None if getattr(self, self._sets_epsilon) else self.USUAL_EPSILON
            defaults |= {
                "max_norm": 1.0 if model == "gan" else _TABLE_NORM if is_table else USUAL_NORM,
                "epsilon": target,
            }
        if self.is_private:
            defaults["sampling"] = self.usual_sampling
        if self.is_private and recipe.optimizer == "adam" and model != "gan":
            # Under noise Adam walks at random, so a longer run needs shorter steps to stray no further.
            steps = (self.epochs or recipe.epochs) * num_examples / (self.batch_size or defaults["batch_size"])
            defaults["learning_rate"] /= math.sqrt(max(1, steps / _ADAM_TUNING_STEPS))
        return dataclasses.replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})
