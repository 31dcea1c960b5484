"""What `--mechanism` puts before the optimizer."""

import dataclasses
from typing import Any, NamedTuple

import optax

from jaxdp.accounting.blogs import Claim, blogs_block_sizes, blogs_claimed_epsilon
from jaxdp.accounting.budget import choose_delta
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.accounting.schedule import SCHEDULES
from jaxdp.errors import InputError
from jaxdp.plan.adaptive import AdaptivePlan
from jaxdp.plan.plan import Plan
from jaxdp.training.settings import USUAL_NORM, Settings
from jaxdp.transforms.clipping import Clipping, as_clipping
from jaxdp.transforms.keys import Key
from jaxdp.transforms.shuffle import block_shuffle, clip_each_tensor


class Shuffling(NamedTuple):
    transform: optax.GradientTransformation
    claim: Claim | None = None
    block_sizes: Any = None


def make_clipping(settings: Settings) -> Clipping:
    clipping = as_clipping(settings.clip_rule or "flat")
    if clipping.quantile is not None:
        return dataclasses.replace(
            clipping, quantile=settings.clip_quantile or clipping.quantile, output_norm=USUAL_NORM
        )
    if settings.clip_quantile is not None:
        raise InputError(f"clip_quantile={settings.clip_quantile} needs clip_rule=adaptive. Add that, or drop it.")
    return clipping


def make_plan(settings: Settings, num_examples: int, seed: Key | None, noisy_count: bool = False) -> Plan | None:
    """The plan for resolved settings, if their mechanism adds noise."""
    if not settings.is_private:
        return None
    given = vars(settings)
    run = {name: given[name] for name in ("batch_size", "epochs", "delta")} | {"num_examples": num_examples}
    shared: dict[str, Any] = run | {"max_norm": settings.max_norm, "clipping": make_clipping(settings), "key": seed}
    shared["noisy_count"] = noisy_count
    shared["unit"] = "user" if settings.users else "example"
    shared |= {"statistics_share": settings.statistics_share, "secure": settings.secure}
    if settings.noise_decay:
        return AdaptivePlan(epsilon=given["epsilon"], **shared)
    shared |= {name: given[name] for name in ("sampling", "bands", "buffers", *SCHEDULES)}
    if settings.mechanism == "dpftrl" and not (settings.bands or settings.buffers):
        shared |= _best_correlation(settings, run)
    if given["noise_multiplier"] is None:
        return Plan.calibrate(epsilon=given["epsilon"], **shared)
    return Plan(noise_multiplier=given["noise_multiplier"], **shared)


def _best_correlation(settings: Settings, run: dict[str, Any]) -> dict[str, Any]:
    for option in Plan.compare(epsilon=settings.epsilon, **run) if settings.epsilon else ():
        if option.settings and option.settings.get("sampling", "poisson") == settings.sampling:
            return option.settings
    raise InputError(
        "mechanism=dpftrl cannot choose its noise for these settings. Give buffers=4, or for small batches bands=N."
    )


def make_shuffling(
    settings: Settings, params: Any, steps: int, num_examples: int, guarantee: Guarantee | None, key: Key | None = None
) -> Shuffling:
    """For resolved settings, the parameters' shapes and what any noise guarantees. The identity if nothing shuffles."""
    if not settings.shuffles:
        return Shuffling(optax.identity())
    max_norm, delta = float(settings.max_norm or 0), choose_delta(settings.delta, num_examples)
    run: dict[str, Any] = {"max_norm": max_norm, "steps": steps, "delta": delta}
    sizes = settings.block_size
    if sizes is None:
        target = settings.epsilon or (guarantee.epsilon if guarantee else 0)
        if guarantee and blogs_claimed_epsilon(params, 1, **run) > target:
            sizes = 1  # the noise gives the guarantee, so the claim's floor is no obstacle
        else:
            sizes = blogs_block_sizes(params, claimed_epsilon=target, **run)
    shuffle = block_shuffle(sizes, key, padded=settings.padded_blocks)
    if guarantee:
        return Shuffling(shuffle, None, sizes)
    claim = Claim(blogs_claimed_epsilon(params, sizes, **run), delta)
    return Shuffling(optax.chain(clip_each_tensor(max_norm), shuffle), claim, sizes)
