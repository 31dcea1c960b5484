"""Augmentation multiplicity (De et al. 2022): an example's gradient is the mean over several random views of it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.errors import require_count
from jaxdp.gradients.analysis import Loss
from jaxdp.sampling.batches import Batch
from jaxdp.transforms.keys import Key, Stream, host_generator

Augment: TypeAlias = Callable[[jax.Array, Any], Any]


def over_views(loss: Loss, augment: Augment, views: int) -> Loss:
    """The mean of `loss` over `views` draws of `augment(key, example)`, for the batches of `with_keys`.

    Guarantee: the views are averaged before clipping, so they cost no privacy. They stay factors.
    """
    require_count(1, views=views)

    def averaged(params: Any, keyed: tuple[Any, jax.Array], *shared: Any) -> jax.Array:
        example, words = keyed
        keys = jax.random.split(jax.random.wrap_key_data(words, impl="threefry2x32"), int(views))
        return jax.vmap(lambda key: loss(params, augment(key, example), *shared))(keys).mean()

    return averaged


def with_keys(batches: Iterable[Batch], key: Key | None = None) -> Iterator[Batch]:
    """Turns each `(batch, mask)` into `((batch, keys), mask)`, with fresh raw key data for each row.

    The keys are as secret as the noise: one more example moves the others to other rows.
    """
    return keyed(batches, host_generator(key, Stream.VIEWS))


def keyed(batches: Iterable[Batch], random: np.random.Generator) -> Iterator[Batch]:
    return (((batch, random.integers(2**32, size=(len(mask), 2), dtype=np.uint32)), mask) for batch, mask in batches)


def shift(key: jax.Array, image: jax.Array) -> jax.Array:
    """Moves an image by up to a twelfth of each side, and at least a pixel, with zeros coming in."""
    reach = np.maximum(np.array(image.shape[:2]) // 12, 1)
    padded = jnp.pad(image, [(side, side) for side in reach] + [(0, 0)] * (image.ndim - 2))
    corner = [*jax.random.randint(key, (2,), 0, 2 * reach + 1), *[0] * (image.ndim - 2)]
    return jax.lax.dynamic_slice(padded, corner, image.shape)


def flip(key: jax.Array, image: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key), image[:, ::-1], image)


def image_augmentation(names: Iterable[str], of_users: bool = False) -> Augment:
    """Of a `Split` with one image, or of a user's rows and their mask."""
    changes = [{"shift": shift, "flip": flip}[name] for name in names]

    def augment(key: jax.Array, example: Any) -> Any:
        for change, own in zip(changes, jax.random.split(key, len(changes)), strict=True):
            example = example._replace(inputs=change(own, example.inputs))
        return example

    def augment_user(key: jax.Array, user: Any) -> Any:
        rows, mask = user
        return jax.vmap(augment)(jax.random.split(key, len(mask)), rows), mask

    return augment_user if of_users else augment
