"""What `--mechanism` puts between the aggregate and the optimizer."""

from typing import Any, NamedTuple

import optax

from jaxdp.accounting.blogs import Claim, blogs_block_sizes, blogs_claimed_epsilon
from jaxdp.accounting.budget import choose_delta
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.plan.plan import Plan
from jaxdp.training.settings import Settings
from jaxdp.transforms.keys import Key
from jaxdp.transforms.shuffle import block_shuffle, clip_each_tensor


class Shuffling(NamedTuple):
    transform: optax.GradientTransformation
    claim: Claim | None = None
    block_sizes: Any = None


def make_plan(settings: Settings, num_examples: int, seed: int | None) -> Plan | None:
    """The plan for resolved settings, if their mechanism adds noise."""
    if not settings.is_private:
        return None
    given = vars(settings)
    shared = {name: given[name] for name in ("batch_size", "max_norm", "epochs", "delta", "sampling")}
    shared |= {"num_examples": num_examples, "key": seed, "unit": "user" if settings.users else "example"}
    if given["noise_multiplier"] is None:
        return Plan.calibrate(epsilon=given["epsilon"], **shared)
    return Plan(noise_multiplier=given["noise_multiplier"], **shared)


def make_shuffling(
    settings: Settings, params: Any, steps: int, num_examples: int, guarantee: Guarantee | None, key: Key | None = None
) -> Shuffling:
    """For resolved settings, the parameters' shapes and what any noise guarantees. The identity if nothing shuffles."""
    if not settings.mechanism.startswith("blogs"):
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
