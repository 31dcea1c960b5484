"""What the mechanisms that clip each example and add Gaussian noise have in common."""

import dataclasses
from typing import Any, ClassVar

import optax

from jaxdp.accounting.guarantee import Guarantee
from jaxdp.errors import InputError
from jaxdp.mechanisms.mechanism import Mechanism, RunSize
from jaxdp.plan.design import Design, make_design
from jaxdp.plan.plan import Plan, check_levels
from jaxdp.transforms.clipping import Clipping, as_clipping
from jaxdp.transforms.release import Levels, Release

USUAL_NORM = 0.1  # the clip norm that the default learning rates were tuned at


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gaussian(Mechanism):
    """Its noise is `noise_multiplier`, or else the least that keeps the run within `epsilon`."""

    adds_noise = True
    clips_examples = True
    fixes_epsilon: ClassVar[str | None] = "noise_multiplier"

    epsilon: float | None = None
    delta: float | None = None
    noise_multiplier: float | None = None
    max_norm: float = USUAL_NORM
    sampling: str = "poisson"
    clip_rule: str = "flat"
    clip_quantile: float | None = None
    statistics_share: float | None = None

    def plan(self, size: RunSize) -> Plan:
        options = self.shared_options(size)
        options.update({"sampling": self.sampling} | self.noise_options(size))
        if self.noise_multiplier is not None:
            return Plan(noise_multiplier=self.noise_multiplier, **options)
        return Plan.calibrate(epsilon=self.target_epsilon, **options)

    def audited_aggregate(
        self, steps: int, sampling_rate: float, batch_size: int
    ) -> tuple[optax.GradientTransformation, Guarantee]:
        design = self.audited_design(steps, sampling_rate)
        noise = self.noise_multiplier or design.least_noise(self.target_epsilon)
        check_levels(noise, self.max_norm)
        levels = Levels(self.max_norm, noise, batch_size)
        release = Release(lambda _: levels, self.clipping(), None, design.correlation())
        return release.transform(), design.account(noise, steps)

    @property
    def target_epsilon(self) -> float:
        if self.epsilon is None:
            raise InputError(
                "The noise is not set. Give --epsilon=EPSILON or --noise_multiplier=NOISE."
            )
        return self.epsilon

    def shared_options(self, size: RunSize) -> dict[str, Any]:
        """Returns the arguments that every kind of plan takes."""
        own = {
            "delta": self.delta,
            "max_norm": self.max_norm,
            "statistics_share": self.statistics_share,
        }
        return size._asdict() | own | {"clipping": self.clipping()}

    def noise_options(self, size: RunSize) -> dict[str, Any]:
        """Returns `Plan`'s arguments for schedules or correlated noise."""
        return {}

    def audited_design(self, steps: int, sampling_rate: float) -> Design:
        """Returns the run of a single example that an audit attacks."""
        return make_design(1, sampling_rate, None, steps, self.delta)

    def clipping(self) -> Clipping:
        clipping = as_clipping(self.clip_rule or "flat")
        if clipping.quantile is not None:
            quantile = self.clip_quantile or clipping.quantile
            return dataclasses.replace(clipping, quantile=quantile, output_norm=USUAL_NORM)
        if self.clip_quantile is not None:
            raise InputError(
                f"--clip_quantile={self.clip_quantile} needs --clip_rule=adaptive. "
                "Add that, or drop it."
            )
        return clipping
