"""Sets DP-SGD beside each kind of correlated noise, for one budget."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxdp.accounting import strategies
from jaxdp.plan.design import Design

_MOST_BANDS, _BUFFERS = 64, 4


class Option(NamedTuple):
    settings: dict[str, Any]  # further arguments of `Plan.calibrate`
    error: float  # the root mean square of the noise in the updates' running sums, in clip norms
    noise_multiplier: float
    neighbouring: str
    copies: int  # of the parameters, that its noise keeps


def compare(design_of: Callable[..., Design], epsilon: float) -> list[Option]:
    """From the least error to the most. `design_of` takes an option's settings."""
    candidates: list[dict[str, Any]] = [{}]
    if design_of(sampling="shuffle").steps <= strategies.MOST_CORRELATED_STEPS:
        most, unamplified = (
            min(design_of(sampling=name).most_bands, _MOST_BANDS) for name in ("poisson", "shuffle")
        )
        counts = {min(2**power, most) for power in range(1, most.bit_length() + 1)} - {1}
        candidates += [{"bands": bands} for bands in sorted(counts)] + [
            {"buffers": _BUFFERS, "sampling": "shuffle"}
        ]
        # Without amplification to lose, more bands are never worse.
        if unamplified > 1:
            candidates.append({"bands": unamplified, "sampling": "shuffle"})
    options = []
    for settings in candidates:
        design = design_of(**settings)
        noise, correlation = design.least_noise(epsilon), design.correlation()
        relation = design.account(noise, design.steps).neighbouring
        options.append(
            Option(
                settings,
                design.error(noise),
                noise,
                relation,
                correlation.copies if correlation else 0,
            )
        )
    return sorted(options, key=lambda option: option.error)
