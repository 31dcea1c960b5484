"""DP-BloGS (Zagardo 2024), which shuffles blocks of each gradient.

The shuffle guarantees nothing.
"""

import dataclasses
from typing import Any

import optax

from jaxdp.accounting.blogs import Claim, blogs_block_sizes, blogs_claimed_epsilon
from jaxdp.accounting.budget import choose_delta
from jaxdp.mechanisms.gaussian import USUAL_NORM, Gaussian
from jaxdp.mechanisms.mechanism import Mechanism, PlannedRun, Stage
from jaxdp.transforms.shuffle import block_shuffle, clip_each_tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class BloGS(Mechanism):
    """The paper's mechanism. Its `epsilon` is only a claim, which sets the blocks' sizes."""

    fixes_epsilon = "block_size"

    epsilon: float | None = None
    delta: float | None = None
    max_norm: float = USUAL_NORM
    block_size: int | None = None
    padded_blocks: bool = False

    def stage(self, params: Any, run: PlannedRun) -> Stage:
        terms = _terms_of_claim(self.max_norm, self.delta, run)
        sizes = self.block_size
        if sizes is None:
            sizes = blogs_block_sizes(params, claimed_epsilon=self.epsilon or 0, **terms)
        shuffle = block_shuffle(sizes, run.key, padded=self.padded_blocks)
        claim = Claim(blogs_claimed_epsilon(params, sizes, **terms), terms["delta"])
        return Stage(optax.chain(clip_each_tensor(self.max_norm), shuffle), claim, sizes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BloGSWithNoise(Gaussian):
    """DP-SGD, and then the shuffle. The noise alone gives the guarantee."""

    block_size: int | None = None
    padded_blocks: bool = False

    def stage(self, params: Any, run: PlannedRun) -> Stage:
        sizes = self.block_size
        if sizes is None:
            guarantee, terms = run.guarantee(), _terms_of_claim(self.max_norm, self.delta, run)
            assert guarantee
            target = self.epsilon or guarantee.epsilon
            if blogs_claimed_epsilon(params, 1, **terms) > target:
                sizes = 1  # the claim's floor is no obstacle, since nothing rests on the claim
            else:
                sizes = blogs_block_sizes(params, claimed_epsilon=target, **terms)
        return Stage(block_shuffle(sizes, run.key, padded=self.padded_blocks), None, sizes)


def _terms_of_claim(max_norm: float, delta: float | None, run: PlannedRun) -> dict[str, Any]:
    return {
        "max_norm": float(max_norm),
        "steps": run.steps,
        "delta": choose_delta(delta, run.num_examples),
    }
