"""The accountant published with DP-BloGS (Zagardo, arXiv 2407.21347).

Its figure is a claim, and the claim is false.

For tensors of d elements in blocks of β, clipped to norm C, over T steps:

    εᵢ = 2·min{ln(1 + d·(e^{2C/√d} − 1)), ln(1 + (β/d)·(e^{2C√(β/d)} − 1))}
    ε = √(2T·ln(1/δ))·s + T·s·(eˢ − 1), where s = Σ εᵢ
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdp.accounting.block_sizes import spread_block_sizes
from jaxdp.accounting.budget import check_run
from jaxdp.accounting.guarantee import round_down, round_up
from jaxdp.errors import InputError, require_count, require_positive, spelt

WHY_NOT_PRIVATE = (
    "DP-BloGS is not differentially private: a shuffle keeps the gradient's values, "
    "so sorting them tells neighbouring data sets apart."
)
_BISECTIONS = 64


@dataclasses.dataclass(frozen=True)
class Claim:
    """What the published accountant says of a run."""

    epsilon: float
    delta: float

    def __str__(self) -> str:
        return (
            f"claimed ε = {round_up(self.epsilon)} at δ = {round_up(self.delta)}. {WHY_NOT_PRIVATE}"
        )


def blogs_claimed_epsilon(
    params: Any, block_sizes: Any, *, max_norm: float, steps: int, delta: float
) -> float:
    """The ε that DP-BloGS claims. It is no guarantee: `jaxdp.audit` refutes it.

    Args:
        params: a pytree of arrays, of their shapes as `jax.eval_shape` gives them, or of their
            sizes.
        block_sizes: as for `block_shuffle`.
        max_norm: the norm that each tensor of the batch's gradient is clipped to.
        steps: the number of updates.
        delta: δ.

    Returns:
        The claimed ε.

    Example:
        >>> round(blogs_claimed_epsilon([1000], 10, max_norm=1, steps=100, delta=1e-5), 4)
        0.2142
    """
    sizes = _checked_sizes(params, max_norm, steps, delta)
    blocks = jax.tree.leaves(spread_block_sizes(block_sizes, params))
    return _compose(
        _per_tensor(sizes, np.minimum(np.array(blocks, float), sizes), max_norm), steps, delta
    )


def blogs_block_sizes(
    params: Any, *, claimed_epsilon: float, max_norm: float, steps: int, delta: float
) -> Any:
    """The block sizes that DP-BloGS chooses for a claimed ε. The claim is no guarantee.

    Each tensor gets its largest block under one common budget.

    Args:
        params, max_norm, steps, delta: as for `blogs_claimed_epsilon`.
        claimed_epsilon: the most that may be claimed.

    Returns:
        A block size for each tensor, in the structure of `params`.

    Example:
        >>> jaxdp.blogs_block_sizes([1000], claimed_epsilon=0.22, max_norm=1, steps=100, delta=1e-5)
        [10]
    """
    require_positive(claimed_epsilon=claimed_epsilon)
    sizes = _checked_sizes(params, max_norm, steps, delta)
    _check_floor(sizes, claimed_epsilon, max_norm, steps, delta)

    def blocks_for(budget: float) -> np.ndarray:
        low, high = np.ones_like(sizes), np.maximum(sizes - 1, 1)
        while (low < high).any():
            middle = np.ceil((low + high) / 2)
            fits = _per_tensor(sizes, middle, max_norm) <= budget
            low, high = (
                np.where(fits, middle, low),
                np.where(fits, high, np.maximum(middle - 1, low)),
            )
        return low

    def meets(budget: float) -> bool:
        return (
            _compose(_per_tensor(sizes, blocks_for(budget), max_norm), steps, delta)
            <= claimed_epsilon
        )

    blocks = blocks_for(_largest(meets, 1e3))
    return jax.tree.unflatten(jax.tree.structure(params), blocks.astype(np.int64).tolist())


def _checked_sizes(params: Any, max_norm: float, steps: int, delta: float) -> np.ndarray:
    require_positive(max_norm=max_norm)
    require_count(1, steps=steps)
    check_run(1, steps, delta, "shuffle")
    sizes = [
        leaf if isinstance(leaf, int | np.integer) else math.prod(leaf.shape)
        for leaf in jax.tree.leaves(params)
    ]
    if not sizes or min(sizes) < 1:
        raise InputError(
            "params is empty, or holds an empty tensor. Give the tensors that are trained."
        )
    return np.array(sizes, float)


@np.errstate(over="ignore")
def _per_tensor(sizes: np.ndarray, blocks: np.ndarray, max_norm: float) -> np.ndarray:
    share = blocks / sizes
    whole = sizes * np.expm1(2 * max_norm / np.sqrt(sizes))
    block = share * np.expm1(2 * max_norm * np.sqrt(share))
    return 2 * np.log1p(np.minimum(whole, block))


@np.errstate(over="ignore")
def _compose(per_tensor: np.ndarray, steps: float, delta: float) -> float:
    total = per_tensor.sum()
    return float(math.sqrt(-2 * steps * math.log(delta)) * total + steps * total * np.expm1(total))


def _largest(holds: Callable[[float], bool], most: float) -> float:
    """The largest number up to `most` for which `holds`, which must hold for all smaller ones."""
    low, high = math.log(1e-30), math.log(most)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(math.exp(middle)) else (low, middle)
    return math.exp(low)


def _check_floor(
    sizes: np.ndarray, target: float, max_norm: float, steps: int, delta: float
) -> None:
    def floor(max_norm: float, steps: float) -> float:
        return _compose(_per_tensor(sizes, np.ones_like(sizes), max_norm), steps, delta)

    if floor(max_norm, steps) > target:
        norm = _largest(lambda norm: floor(norm, steps) <= target, max_norm)
        fewer = math.floor(_largest(lambda count: floor(max_norm, count) <= target, steps))
        raise InputError(
            f"DP-BloGS cannot claim ε = {target:g} here: even blocks of one element claim "
            f"{round_up(floor(max_norm, steps))}. Use {spelt('max_norm')}={round_down(norm, 3)}"
            + (f", or at most {fewer:,} of the {steps:,} steps." if fewer else ".")
        )
