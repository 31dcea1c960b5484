"""Augmentation multiplicity (De et al. 2022): an example's gradient is the mean over several random
views of it.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.errors import InputError, require_count, spelt
from jaxdp.gradients.analysis import Loss
from jaxdp.models.model import DropoutKey
from jaxdp.sampling.batches import Batch
from jaxdp.transforms.keys import Key, Stream, host_generator

Augment: TypeAlias = Callable[[jax.Array, Any], Any]


def over_views(loss: Loss, augment: Augment, views: int) -> Loss:
    """Averages a loss over several random views of each example.

    Guarantee: the views are averaged before clipping, so they cost no privacy.

    Args:
        loss: as for `per_example_grad`.
        augment: `augment(key, example)` gives one view.
        views: how many to draw.

    Returns:
        A loss for the batches of `with_keys`.

    Example:
        >>> flip = lambda key, x: jnp.where(jax.random.bernoulli(key), x[::-1], x)
        >>> loss = jaxdp.over_views(lambda w, x: w * x.sum(), flip, views=4)
        >>> ((batch, mask),) = jaxdp.with_keys([(np.array([[1.0, 2.0]]), np.array([True]))])
        >>> jaxdp.per_example_grad(loss)(jnp.ones(()), batch, mask=mask).norms().tolist()
        [3.0]
    """
    require_count(1, views=views)

    def averaged(params: Any, keyed: tuple[Any, jax.Array], *shared: Any) -> jax.Array:
        example, words = keyed
        keys = jax.random.split(jax.random.wrap_key_data(words, impl="threefry2x32"), int(views))
        return jax.vmap(lambda key: loss(params, augment(key, example), *shared))(keys).mean()

    return averaged


def with_dropout(loss: Loss, takes_keys: bool) -> Loss:
    """A model's loss, for the batches of `with_keys`. The loss of views already `takes_keys`."""

    def dropped(params: Any, keyed: tuple[Any, jax.Array], *shared: Any) -> jax.Array:
        key = jax.random.wrap_key_data(keyed[1], impl="threefry2x32")
        own = DropoutKey(jax.random.fold_in(key, 2**31 - 1))  # past any view's number
        return loss(params, keyed if takes_keys else keyed[0], *shared, own)

    return dropped


def with_keys(batches: Iterable[Batch], key: Key | None = None) -> Iterator[Batch]:
    """Gives each row of each batch a fresh random key, as for dropout or augmentation.

    The keys are as secret as the noise: one more example moves the others to other rows.

    Args:
        batches: `(batch, mask)` pairs.
        key: as for `add_gaussian_noise`.

    Returns:
        `((batch, keys), mask)` pairs, where `keys` is raw key data.

    Example:
        >>> (((batch, keys), mask),) = jaxdp.with_keys([(np.zeros(3), np.ones(3, bool))])
        >>> keys.shape
        (3, 2)
    """
    random = host_generator(key, Stream.VIEWS)
    return (((batch, draw_keys(random, len(mask))), mask) for batch, mask in batches)


def draw_keys(random: np.random.Generator, count: int) -> np.ndarray:
    return random.integers(2**32, size=(count, 2), dtype=np.uint32)


def shift(key: jax.Array, image: jax.Array) -> jax.Array:
    """Moves an image by up to a twelfth of each side, and at least a pixel, with zeros coming
    in.
    """
    reach = np.maximum(np.array(image.shape[:2]) // 12, 1)
    padded = jnp.pad(image, [(side, side) for side in reach] + [(0, 0)] * (image.ndim - 2))
    corner = [*jax.random.randint(key, (2,), 0, 2 * reach + 1), *[0] * (image.ndim - 2)]
    return jax.lax.dynamic_slice(padded, corner, image.shape)


def flip(key: jax.Array, image: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key), image[:, ::-1], image)


def image_augmentation(names: str, of_users: bool = False) -> Augment:
    """The random changes to an image that `--augment` names.

    Args:
        names: "shift", "flip", or "shift,flip".
        of_users: whether an example is a user's `(rows, mask)`, and not one row.

    Returns:
        `augment(key, example)`, for `over_views`. A row is a `Split` with one image.

    Example:
        >>> row = jaxdp.data.Split(jnp.ones((4, 4)), 7)
        >>> image_augmentation("flip")(jax.random.key(0), row).inputs.shape
        (4, 4)
    """
    try:
        changes = [
            {"shift": shift, "flip": flip}[name.strip().lower()] for name in names.split(",")
        ]
    except KeyError:
        raise InputError(
            f"{spelt('augment')}={names} is unknown. Use shift, flip, or shift,flip."
        ) from None

    def augment(key: jax.Array, example: Any) -> Any:
        for change, own in zip(changes, jax.random.split(key, len(changes)), strict=True):
            example = example._replace(inputs=change(own, example.inputs))
        return example

    def augment_user(key: jax.Array, user: Any) -> Any:
        rows, mask = user
        return jax.vmap(augment)(jax.random.split(key, len(mask)), rows), mask

    return augment_user if of_users else augment
