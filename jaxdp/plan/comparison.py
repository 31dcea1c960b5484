"""Sets DP-SGD beside each kind of correlated noise, for one budget."""

import dataclasses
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


def compare(plain: Design, epsilon: float) -> list[Option]:
    """From the least error to the most. `plain` is DP-SGD under Poisson sampling."""
    candidates: list[dict[str, Any]] = [{}]
    if plain.steps <= strategies.MOST_STEPS:
        most = min(plain.most_bands, _MOST_BANDS)
        counts = {min(2**power, most) for power in range(1, most.bit_length() + 1)} - {1}
        candidates += [*({"bands": bands} for bands in sorted(counts)), {"buffers": _BUFFERS, "sampling": "shuffle"}]
    options = []
    for settings in candidates:
        design = dataclasses.replace(plain, **settings)
        noise, correlation = design.least_noise(epsilon), design.correlation()
        relation = design.account(noise, design.steps).neighbouring
        options.append(Option(settings, design.error(noise), noise, relation, correlation.copies if correlation else 0))
    return sorted(options, key=lambda option: option.error)
