"""GNQ as an estimate of the information that a run discloses about membership."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdp.errors import InputError, require_count, require_positive, spelt


def disclosed_bits(
    scores: ArrayLike, *, pool_size: int, num_members: int, batch_size: float
) -> jax.Array:
    """An estimate, not a bound, of the bits that a run's steps disclose about each example's
    membership.

    With p = num_members / pool_size and κ = (1 − B/num_members) / (p·(1 − B/pool_size)), each step
    adds ½·[log₂(1 + GNQ) − p·log₂(1 + κ·GNQ)]. The sum is capped at the entropy of membership.
    The formula treats the batch's gradient as Gaussian.

    Args:
        scores: (steps, pool_size), or (pool_size,) for one step: GNQ taken over the whole pool. A
            batch's GNQ is only a ranking, and does not convert to bits.
        pool_size: the number of examples that the training set was drawn from.
        num_members: the size of the training set.
        batch_size: B.

    Returns:
        Each example's estimate in bits, (pool_size,).

    Example:
        >>> bits = jaxdp.disclosed_bits([0.0, 1e9], pool_size=2, num_members=1, batch_size=1)
        >>> bits.round(2).tolist()
        [0.0, 1.0]
    """
    require_count(1, pool_size=pool_size, num_members=num_members)
    require_positive(batch_size=batch_size)
    if not batch_size <= num_members < pool_size:
        raise InputError(
            f"{spelt('batch_size')}={batch_size}, num_members={num_members} and "
            f"pool_size={pool_size} describe no doubt about "
            "membership. Use batch_size ≤ num_members < pool_size."
        )
    scores = jnp.atleast_2d(jnp.asarray(scores))
    if scores.shape[1:] != (pool_size,):
        raise InputError(
            f"scores has shape {scores.shape}. "
            f"Score the whole pool at each step: (steps, {pool_size})."
        )
    share = num_members / pool_size
    kappa = (1 - batch_size / num_members) / (share * (1 - batch_size / pool_size))
    nats = (jnp.log1p(scores) - share * jnp.log1p(kappa * scores)).sum(axis=0) / 2
    entropy = -share * math.log(share) - (1 - share) * math.log1p(-share)
    return jnp.clip(nats, 0, entropy) / math.log(2)
