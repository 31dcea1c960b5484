"""Transforms that reduce per-example gradients to one update."""

from collections.abc import Callable
from typing import Any

import optax

from jaxdp.errors import require_non_negative, require_positive
from jaxdp.gradients.per_example import PerExampleGrads, from_updates
from jaxdp.transforms.checks import check_placement, check_settings
from jaxdp.transforms.clipping import Clipping, as_clipping, clipped_sum, steadied
from jaxdp.transforms.keys import Key, secured
from jaxdp.transforms.release import Levels, Release


def clip_and_sum(max_norm: float) -> optax.GradientTransformation:
    """Sums per-example gradients, each scaled down to at most `max_norm`: Σᵢ gᵢ · min(1, C/‖gᵢ‖).

    Guarantee: one example adds a vector of norm at most `max_norm` to the sum, whatever that
    example holds. The sum is float32 or wider, since rounding it further could break the bound.

    Args:
        max_norm: C, the largest norm that one example's gradient keeps.

    Returns:
        An optax transform from per-example gradients to their clipped sum. It adds no noise.

    Example:
        >>> import jax.numpy as jnp
        >>> clip = clip_and_sum(max_norm=1.0)
        >>> total, _ = clip.update(jnp.array([[3.0, 4.0], [0.1, 0.0]]), clip.init(jnp.zeros(2)))
        >>> [round(value, 4) for value in total.tolist()]
        [0.7, 0.8]
    """
    check_settings(require_positive, max_norm=max_norm)
    return _reduction(lambda grads: steadied(clipped_sum(grads, max_norm), max_norm))


def mean_over_examples() -> optax.GradientTransformation:
    """Averages per-example gradients over the rows that the mask keeps. Not private.

    Returns:
        An optax transform, to stand where a private aggregate would.

    Example:
        >>> mean = jaxdp.mean_over_examples()
        >>> mean.update(jnp.array([[1.0], [3.0]]), mean.init(jnp.zeros(1)))[0].tolist()
        [2.0]
    """
    return _reduction(PerExampleGrads.mean)


def dp_aggregate(
    max_norm: float,
    noise_multiplier: float,
    expected_batch_size: float,
    key: Key | None = None,
    *,
    clipping: Clipping | str = "flat",
    secure: bool = True,
) -> optax.GradientTransformation:
    """DP-SGD's gradient (Abadi et al. 2016): (Σᵢ clip(gᵢ) + N(0, (z·C)²)) / expected_batch_size.

    Guarantee: each update is a Gaussian mechanism with noise multiplier z, for adding or removing
    one example of the batch. A run's ε also depends on how batches are drawn: `Plan` ties the two.

    Args:
        max_norm: C, the largest norm that one example's gradient keeps.
        noise_multiplier: z.
        expected_batch_size: the public divisor.
        key: as for `add_gaussian_noise`.
        clipping: a `Clipping`, or its name. If it adapts, `max_norm` is read only by `init`.
        secure: as for `add_gaussian_noise`.

    Returns:
        An optax transform from per-example gradients to their noisy mean. It goes first in a chain.

    Example:
        >>> private = jaxdp.dp_aggregate(1.0, noise_multiplier=1.0, expected_batch_size=1000, key=0)
        >>> mean, _ = private.update(jnp.full((1000, 1), 7.0), private.init(jnp.zeros(1)))
        >>> round(float(mean[0]), 2)
        1.0
    """
    check_settings(require_positive, max_norm=max_norm, expected_batch_size=expected_batch_size)
    check_settings(require_non_negative, noise_multiplier=noise_multiplier)
    check_settings(
        require_non_negative, **{"noise_multiplier × max_norm": noise_multiplier * max_norm}
    )
    levels = Levels(max_norm, noise_multiplier, expected_batch_size)
    return Release(lambda _: levels, as_clipping(clipping), secured(key, secure)).transform()


def _reduction(reduce: Callable[[PerExampleGrads], Any]) -> optax.GradientTransformation:
    def init(params: optax.Params) -> optax.EmptyState:
        check_placement(params)
        return optax.EmptyState()

    def update(
        grads: Any, state: optax.EmptyState, params: optax.Params | None = None
    ) -> tuple[Any, optax.EmptyState]:
        return reduce(from_updates(grads, params)), state

    return optax.GradientTransformation(init, update)
