"""Gradient inversion (Geiping et al. 2020): rebuilding a batch's inputs from its gradient."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike
from scipy import optimize, spatial
from skimage import metrics

from jaxdp.errors import InputError, require_count, require_non_negative, require_positive


class Comparison(NamedTuple):
    """For each original: the reconstruction paired with it, and how close that is."""

    images: np.ndarray
    mse: np.ndarray
    ssim: np.ndarray


def invert_gradient(
    loss: Callable[..., jax.Array],
    params: Any,
    gradient: Any,
    guess: ArrayLike,
    labels: Any,
    *,
    steps: int = 1000,
    learning_rate: float = 0.1,
    smoothness: float = 1e-2,
    bounds: tuple[float, float] = (0.0, 1.0),
) -> jax.Array:
    """Searches for inputs whose gradient points the way that `gradient` does.

    Args:
        loss: `loss(params, (inputs, label))`, for one example.
        params: where the gradient was taken.
        gradient: the batch's sum or mean, with or without noise, shaped like `params`.
        guess: where to start, (B, *input shape), such as noise.
        labels: the batch's labels, which the attacker is assumed to know.
        steps: of Adam, on the sign of the gradient.
        learning_rate: its first rate, as a share of the inputs' range.
        smoothness: the weight of total variation along an input's first two axes. Use 0 for tables.
        bounds: the least and the greatest value of an input.

    Returns:
        The inputs that it found, shaped like `guess`.

    Example:
        >>> loss = lambda w, example: jnp.dot(w, example[0])
        >>> gradient, guess = jnp.array([1.0, 0.0]), jnp.full((1, 2), 0.5)
        >>> params, labels = jnp.ones(2), jnp.zeros(1)
        >>> found = invert_gradient(loss, params, gradient, guess, labels, smoothness=0)
        >>> bool(found[0, 0] > 0.4), bool(found[0, 1] < 0.05)
        (True, True)
    """
    require_count(1, steps=steps)
    require_positive(
        learning_rate=learning_rate, **{"bounds[1] − bounds[0]": bounds[1] - bounds[0]}
    )
    require_non_negative(smoothness=smoothness)
    if jax.tree.map(jnp.shape, gradient) != jax.tree.map(jnp.shape, params):
        raise InputError(
            "gradient is not shaped like params. "
            "Give the batch's mean gradient, not one per example."
        )
    largest = optax.tree.norm(gradient, ord="inf")
    if not 0 < largest < np.inf:
        raise InputError(
            "gradient is zero or not finite, so it has no direction to match. Use another batch."
        )
    target, inputs = optax.tree.scale(1 / largest, gradient), jnp.asarray(guess, jnp.float32)
    if {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(labels)} != {inputs.shape[:1]}:
        raise InputError(
            f"guess has shape {inputs.shape}, which labels does not match. "
            "Give each a row per example."
        )
    state = optax.scale_by_adam().init(inputs)
    for step in range(steps):  # on the host, since a CPU runs convolutions slowly inside a loop
        rate = (
            learning_rate
            * (bounds[1] - bounds[0])
            * 0.1 ** sum(8 * step >= part * steps for part in (3, 5, 7))
        )
        inputs, state = _improve(
            loss, params, target, inputs, labels, state, rate, smoothness, bounds
        )
    return inputs


@functools.partial(jax.jit, static_argnames="loss")
def _improve(
    loss: Callable[..., jax.Array],
    params: Any,
    target: Any,
    inputs: jax.Array,
    labels: Any,
    state: Any,
    rate: float,
    smoothness: float,
    bounds: tuple[float, float],
) -> tuple[jax.Array, Any]:
    def mismatch(inputs: jax.Array) -> jax.Array:
        gradient = jax.grad(
            lambda params: jax.vmap(loss, (None, 0))(params, (inputs, labels)).sum()
        )(params)
        squares = optax.tree.vdot(gradient, gradient) * optax.tree.vdot(target, target)
        variation = sum(
            jnp.abs(jnp.diff(inputs, axis=axis)).mean() for axis in range(1, min(inputs.ndim, 3))
        )
        return smoothness * variation - optax.tree.vdot(gradient, target) / jnp.sqrt(
            squares + 1e-24
        )

    direction, state = optax.scale_by_adam().update(
        jnp.sign(jnp.nan_to_num(jax.grad(mismatch)(inputs))), state
    )
    return jnp.clip(inputs - rate * jnp.asarray(direction), *bounds), state


def compare_images(
    originals: ArrayLike, reconstructions: ArrayLike, *, data_range: float = 1.0
) -> Comparison:
    """Measures how closely an inversion attack has rebuilt a batch of images.

    A gradient does not fix the batch's order, so images are first paired for the least total error.

    Args:
        originals, reconstructions: (B, height, width) or (B, height, width, channels), at least
            7×7.
        data_range: the greatest value of a pixel less the least.

    Returns:
        The reconstructions in the originals' order, and each one's mean squared error and SSIM
        (Wang et al. 2004).

    Example:
        >>> images = np.random.default_rng(0).random((2, 8, 8))
        >>> _, errors, ssims = jaxdp.attacks.compare_images(images, images[::-1])
        >>> errors.round(6).tolist(), ssims.round(6).tolist()
        ([0.0, 0.0], [1.0, 1.0])
    """
    originals, images = np.asarray(originals, np.float64), np.asarray(reconstructions, np.float64)
    if (
        originals.shape != images.shape
        or originals.ndim not in (3, 4)
        or min(originals.shape[1:3]) < 7
    ):
        raise InputError(
            f"The batches have shapes {originals.shape} and {images.shape}. "
            "Give two of one shape, (B, height, width[, channels]), at least 7×7."
        )
    errors = spatial.distance.cdist(
        *(batch.reshape(len(batch), -1) for batch in (originals, images)), "sqeuclidean"
    )
    rows, partners = optimize.linear_sum_assignment(errors)
    ssim = functools.partial(
        metrics.structural_similarity,
        data_range=data_range,
        channel_axis=2 if originals.ndim == 4 else None,
    )
    images = images[partners]
    return Comparison(
        images,
        errors[rows, partners] / images[0].size,
        np.array(list(map(ssim, originals, images))),
    )
