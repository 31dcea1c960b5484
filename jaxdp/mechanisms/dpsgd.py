"""DP-SGD (Abadi et al. 2016): independent noise at each step."""

import dataclasses
from typing import Any

from jaxdp.accounting.schedule import SCHEDULES
from jaxdp.errors import InputError
from jaxdp.mechanisms.gaussian import Gaussian
from jaxdp.mechanisms.mechanism import RunSize
from jaxdp.plan.adaptive import AdaptivePlan
from jaxdp.plan.plan import Plan


@dataclasses.dataclass(frozen=True, kw_only=True)
class DPSGD(Gaussian):
    """Its noise, batch size and clip norm may follow schedules, or its noise the validation
    loss.
    """

    noise_schedule: tuple[float, ...] | None = None
    batch_schedule: tuple[float, ...] | None = None
    norm_schedule: tuple[float, ...] | None = None
    noise_decay: float | None = None

    def __post_init__(self) -> None:
        if self.noise_decay is None:
            return
        if not 0.5 <= self.noise_decay < 1:
            raise InputError(
                f"--noise_decay={self.noise_decay} is out of range. Use 0.5 up to 1, such as 0.8."
            )
        for name in (*SCHEDULES, "noise_multiplier", "sampling"):
            value = getattr(self, name)
            if value not in (None, "poisson"):
                raise InputError(
                    f"--noise_decay={self.noise_decay} cannot take --{name}={value}. Drop one."
                )

    def plan(self, size: RunSize) -> Plan:
        if self.noise_decay:
            return AdaptivePlan(epsilon=self.target_epsilon, **self.shared_options(size))
        return super().plan(size)

    def noise_options(self, size: RunSize) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SCHEDULES}
