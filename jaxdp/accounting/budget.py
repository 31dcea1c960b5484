"""From noise to ε, and from ε to noise."""

import functools
import math

from scipy import optimize

from jaxdp.accounting import accountants
from jaxdp.accounting.guarantee import SAMPLINGS, Guarantee
from jaxdp.accounting.schedule import MOST_STEPS
from jaxdp.errors import InputError, require_count, require_non_negative, require_positive

_ACCOUNTANTS = {"poisson": accountants.poisson, "fixed": accountants.fixed, "shuffle": accountants.shuffle}
_LEAST_NOISE, _MOST_NOISE = 1e-6, 1e12


@functools.lru_cache(maxsize=1024)
def account(noise_multiplier: float, sampling_rate: float, steps: int, delta: float, sampling: str) -> Guarantee:
    """The tightest guarantee that we can prove for `steps` steps of DP-SGD."""
    require_non_negative(noise_multiplier=noise_multiplier)
    check_run(sampling_rate, steps, delta, sampling)
    if steps == 0 or noise_multiplier < _LEAST_NOISE:
        bounds = {"gdp": 0.0 if steps == 0 else math.inf}
    else:
        # More noise is post-processing, so the bound for less noise still holds.
        bounds = _ACCOUNTANTS[sampling](min(noise_multiplier, _MOST_NOISE), sampling_rate, int(steps), delta)
    best = min(bounds, key=bounds.__getitem__)
    bound, relation = max(0.0, float(bounds[best])), SAMPLINGS[sampling][0]
    return Guarantee(bound, delta, noise_multiplier, sampling, sampling_rate, int(steps), "example", relation, best)


def epsilon(
    *, noise_multiplier: float, sampling_rate: float, steps: int, delta: float, sampling: str = "poisson"
) -> float:
    """An upper bound on the ε of DP-SGD, for one example.

    Args:
        noise_multiplier: the noise's standard deviation, in units of the clip norm.
        sampling_rate: the (expected) batch size over the number of examples.
        steps: how many noisy updates are made.
        delta: δ.
        sampling: how batches are really drawn: "poisson" (neighbours add or remove an example),
            "fixed" (they replace one) or "shuffle" (they replace one by a blank).

    Example:
        >>> round(epsilon(noise_multiplier=0.7, sampling_rate=0.01, steps=120, delta=1e-5), 2)
        2.46
    """
    require_count(0, steps=steps)
    return account(float(noise_multiplier), float(sampling_rate), int(steps), float(delta), sampling).epsilon


def calibrate_noise(
    *, epsilon: float, sampling_rate: float, steps: int, delta: float, sampling: str = "poisson"
) -> float:
    """The least noise multiplier, to about 0.1%, that meets `epsilon`. Arguments are as for `epsilon`.

    Guarantee: the ε of the multiplier returned is at most the target.
    """
    require_positive(epsilon=epsilon)
    require_count(1, steps=steps)
    check_run(sampling_rate, steps, delta, sampling)
    enough = []

    def excess(log_noise: float) -> float:
        noise = float(f"{math.exp(log_noise):.5g}")  # short enough to print in full
        spent = account(noise, float(sampling_rate), int(steps), float(delta), sampling).epsilon
        if spent <= epsilon:
            enough.append(noise)
        return math.log(min(max(spent / epsilon, 1e-3), 1e30))

    # ε falls at least as fast as 1/z, so a step of the excess usually brackets the answer at once.
    here = 0.0
    while True:
        there = here + math.copysign(min(max(abs(excess(here)), 0.2), 2), excess(here) or -1)
        if (excess(here) > 0) != (excess(there) > 0):
            break
        if not _LEAST_NOISE < math.exp(there) < _MOST_NOISE:
            raise InputError(f"No noise multiplier gives epsilon={epsilon}. Use a less extreme target.")
        here = there
    optimize.brentq(excess, here, there, xtol=5e-4)
    return min(enough)


def require_noise(noise_multiplier: float) -> None:
    require_positive(noise_multiplier=noise_multiplier)
    if noise_multiplier < _LEAST_NOISE:
        raise InputError(f"noise_multiplier={noise_multiplier} gives no privacy at all. Use more noise, such as 1.")


def choose_delta(delta: float | None, num_examples: int) -> float:
    """`delta`, which must be under 1/N. By default 1e-5, or 1/(10N) where that is not."""
    if delta is None:
        return 1e-5 if num_examples < 100_000 else 1 / (10 * num_examples)
    if delta >= 1 / num_examples:
        raise InputError(
            f"delta={delta:g} is not under 1/N for {num_examples:,} examples, so it would allow publishing "
            f"one outright. Use {choose_delta(None, num_examples):g}."
        )
    return float(delta)


def check_run(sampling_rate: float, steps: int, delta: float, sampling: str) -> None:
    require_count(0, steps=steps)
    if steps > MOST_STEPS:
        raise InputError(f"steps={steps} is past the accountant's limit. Use at most {MOST_STEPS}.")
    if not 1e-12 <= sampling_rate <= 1:
        raise InputError(f"sampling_rate={sampling_rate} is out of range. Use a number from 1e-12 up to 1.")
    if not 0 < delta < 1:
        raise InputError(f"delta={delta} is out of range. Use a number between 0 and 1, such as 1e-5.")
    if sampling not in SAMPLINGS:
        raise InputError(f"sampling={sampling} is unknown. Use one of: {', '.join(SAMPLINGS)}.")
