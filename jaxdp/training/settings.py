"""A training run's settings: the checks between them, and the defaults that fill them in."""

import dataclasses
import math
from typing import Any, ClassVar

from jaxdp.errors import InputError, require_count, require_positive, require_share
from jaxdp.mechanisms import MECHANISMS
from jaxdp.mechanisms.gaussian import USUAL_NORM
from jaxdp.mechanisms.mechanism import Mechanism
from jaxdp.models.catalog import spec_of
from jaxdp.models.spec import ORDINARY, ModelSpec, Recipe
from jaxdp.training import options
from jaxdp.training.options import AUGMENTATIONS, names_in

# A table's features are each seen seldom, so they take longer steps than pixels do.
_TABLE, _TABLE_NORM = Recipe(1024, 20, "adam", 3e-2), 1.0
_ADAM_TUNING_STEPS = 80
_NEED_NOISE = ("private_evaluation", "two_passes")
_NOT_FOR_GAN = (
    *("users", "augment", "features", "whiten", "ema_decay", "noise_decay"),
    *("microbatch_size", "max_memory", "two_passes"),
)


@dataclasses.dataclass(frozen=True)
class Settings(
    options.GANOptions,
    options.ExecutionOptions,
    options.ModelOptions,
    options.OptimizerOptions,
    options.GuaranteeOptions,
    options.MechanismOptions,
    options.MainOptions,
):
    """What to train and how. Whatever is None takes its default in `resolve`."""

    USUAL_EPSILON: ClassVar[float] = 3.0

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        self._check_mechanism(given)
        require_positive(**{name: value for name, value in given.items() if isinstance(value, int | float)})
        self._check_recipe(given)
        self._check_gan(given)

    def _check_mechanism(self, given: dict[str, Any]) -> None:
        kind = MECHANISMS[self.mechanism]
        unread = [name for name in names_in(options.MechanismOptions) if name not in names_in(kind)]
        if not kind.adds_noise:
            unread += _NEED_NOISE
        for name in unread:
            if name in given:
                raise InputError(
                    f"{name}={given[name]} has no effect with mechanism={self.mechanism}. Drop one of them."
                )
        other = kind.fixes_epsilon
        if "epsilon" in given and other in given:
            raise InputError(f"epsilon={self.epsilon} and {other}={given[str(other)]} each fix the other. Give one.")
        self.build_mechanism()  # which checks its own settings

    def _check_recipe(self, given: dict[str, Any]) -> None:
        if "lora_rank" in given and not self.spec.adapted:
            raise InputError(f"lora_rank={self.lora_rank} needs a pretrained model to adapt. Give model=hf:NAME.")
        if "max_memory" in given and "microbatch_size" in given:
            raise InputError(
                f"max_memory={self.max_memory} would choose microbatch_size={self.microbatch_size}. Give one."
            )
        may_loop = self.scan_layers or self.spec.runs_user_code or self.spec.is_heavy or self.spec.generates
        if self.two_passes and not may_loop:
            raise InputError(
                "--two_passes has no effect on layers that are not scanned. Add --scan_layers, or drop it."
            )
        if "rows_per_user" in given and "users" not in given:
            raise InputError(f"rows_per_user={self.rows_per_user} needs each row's user. Give users=NAME.")
        require_share(**{name: given[name] for name in ("ema_decay", "statistics_share") if name in given})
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

    def _check_gan(self, given: dict[str, Any]) -> None:
        require_count(10, num_samples=given.get("num_samples", 10))
        if not self.spec.generates:
            for name in names_in(options.GANOptions):
                if name in given:
                    raise InputError(f"{name}={given[name]} is only for model=gan. Drop it.")
            return
        for name in _NOT_FOR_GAN:
            if name in given:
                raise InputError(f"{name}={given[name]} is not for model=gan. Drop it.")
        adapts = "adaptive" in str(self.clip_rule).lower()  # the fakes would vote on the norm too
        if adapts or self.dtype != "float32" or self.scan_layers or self.remat:
            raise InputError("model=gan takes no adaptive norm, scan, remat or other dtype. Drop that flag.")

    def build_mechanism(self) -> Mechanism:
        kind = MECHANISMS[self.mechanism]
        own = {name: getattr(self, name) for name in names_in(kind)}
        return kind(**{name: value for name, value in own.items() if value is not None})

    @property
    def spec(self) -> ModelSpec:
        return spec_of(self.model or "linear")

    @property
    def augmentations(self) -> list[str]:
        return [name.strip().lower() for name in self.augment.split(",")] if self.augment else []

    @property
    def is_private(self) -> bool:
        return MECHANISMS[self.mechanism].adds_noise

    @property
    def usual_sampling(self) -> str:
        return self.sampling or ("shuffle" if self.buffers else "poisson")

    @property
    def not_covered(self) -> tuple[str, ...]:
        """What the model holds before training, which no ε covers."""
        found = []
        if self.spec.is_pretrained or self.features:
            found.append("the data that the model was pretrained on")
        if self.spec.runs_user_code:
            found.append("whatever the model's own code holds or reads")
        return tuple(found)

    def with_usual_statistics(self, estimates_scale: bool = False) -> "Settings":
        """For a run with a ledger, which can charge for them."""
        whiten = (self.spec.whitens or bool(self.features)) if self.whiten is None else self.whiten
        is_charged = self.is_private and (whiten or estimates_scale)
        if self.statistics_share and not is_charged and not self.private_evaluation:
            raise InputError(f"statistics_share={self.statistics_share} has nothing to pay for. Give whiten=true.")
        share = self.statistics_share or (0.1 if is_charged else None)
        return dataclasses.replace(self, whiten=whiten, statistics_share=share)

    def resolve(self, num_examples: int, is_text: bool, is_table: bool = False) -> "Settings":
        """These settings with the defaults filled in, from public facts alone."""
        model = self.model or ("gpt" if is_text else "linear")
        spec = spec_of(model)
        recipe = self._recipe(spec, is_table)
        if (self.optimizer or recipe.optimizer) != recipe.optimizer and self.learning_rate is None:
            raise InputError(f"optimizer={self.optimizer} has no default rate for this model. Give learning_rate=RATE.")
        batch_size = self.batch_size or min(recipe.batch_size, max(1, num_examples // 4))
        defaults: dict[str, Any] = recipe._asdict() | {"model": model, "batch_size": batch_size}
        if self.users:
            defaults["rows_per_user"] = 16
        if self.augment:
            defaults["views"] = 4
        if spec.generates:
            defaults |= {"discriminator_steps": 1, "fake_batch_size": batch_size, "num_samples": max(num_examples, 10)}
        if fixes_epsilon := MECHANISMS[self.mechanism].fixes_epsilon:
            defaults["max_norm"] = spec.max_norm or (_TABLE_NORM if is_table else USUAL_NORM)
            defaults["epsilon"] = None if getattr(self, fixes_epsilon) else self.USUAL_EPSILON
        if self.is_private:
            defaults["sampling"] = self.usual_sampling
        if self.is_private and recipe.optimizer == "adam" and not spec.generates:
            # Under noise Adam walks at random, so a longer run needs shorter steps to stray no further.
            steps = (self.epochs or recipe.epochs) * num_examples / batch_size
            defaults["learning_rate"] /= math.sqrt(max(1, steps / _ADAM_TUNING_STEPS))
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **missing)

    def _recipe(self, spec: ModelSpec, is_table: bool) -> Recipe:
        if is_table:
            private, ordinary = _TABLE, ORDINARY._replace(learning_rate=_TABLE.learning_rate)
        elif self.lora_rank and spec.adapted:
            private, ordinary = spec.adapted
        else:
            private, ordinary = spec.private, spec.ordinary
        return private if self.is_private else ordinary
