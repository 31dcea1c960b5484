"""DP-SGD at `--noise_multiplier=0`, which tells the cost of clipping from that of the noise."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax

from jaxdp.accounting.guarantee import Guarantee
from jaxdp.errors import InputError
from jaxdp.gradients.per_example import PerExampleGrads, from_updates
from jaxdp.mechanisms.gaussian import USUAL_NORM
from jaxdp.mechanisms.mechanism import Mechanism
from jaxdp.transforms.clipping import as_clipping, clipped_sum


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClippingAlone(Mechanism):
    """Samples and clips as DP-SGD does. It adds no noise, and so guarantees nothing."""

    clips_examples = True
    fixes_epsilon = "noise_multiplier"

    noise_multiplier: float = 0
    max_norm: float = USUAL_NORM
    sampling: str = "poisson"
    clip_rule: str = "flat"

    def __post_init__(self) -> None:
        if as_clipping(self.clip_rule).quantile is not None:
            raise InputError(
                "--noise_multiplier=0 takes no adaptive norm. Give a fixed --max_norm in its place."
            )

    def accumulator(self, batch_size: int) -> Callable[..., Any]:
        def accumulate(total: Any, grads: PerExampleGrads, _: Any) -> Any:
            clipped = clipped_sum(grads, self.max_norm, as_clipping(self.clip_rule))
            part = optax.tree.scale(1 / batch_size, clipped)
            return part if total is None else optax.tree.add(total, part)

        return accumulate

    def audited_aggregate(
        self, steps: int, sampling_rate: float, batch_size: int
    ) -> tuple[optax.GradientTransformation, Guarantee | None]:
        accumulate = self.accumulator(batch_size)
        return optax.stateless(
            lambda grads, params: accumulate(None, from_updates(grads, params), None)
        ), None
