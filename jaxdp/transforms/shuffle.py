"""The two operations of DP-BloGS (Zagardo, arXiv 2407.21347).

Neither gives differential privacy.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdp.accounting.block_sizes import spread_block_sizes
from jaxdp.errors import InputError, require_positive
from jaxdp.gradients.per_example import PerExampleGrads
from jaxdp.gradients.rounding import working_dtype
from jaxdp.transforms.checks import check_settings
from jaxdp.transforms.gaussian import subkey
from jaxdp.transforms.keys import Key, Stream, stream_key


class ShuffleState(NamedTuple):
    key: jax.Array
    count: jax.Array  # type: ignore[assignment]  # optax's usual name, though tuples have a `count`


def clip_each_tensor(max_norm: float) -> optax.GradientTransformation:
    """Scales down each tensor of a batch's gradient, as DP-BloGS does. It bounds no example's part.

    Args:
        max_norm: the largest norm that a tensor keeps.

    Returns:
        An optax transform.

    Example:
        >>> clip = jaxdp.clip_each_tensor(5.0)
        >>> clip.update(jnp.array([30.0, 40.0]), clip.init(None))[0].round().tolist()
        [3.0, 4.0]
    """
    check_settings(require_positive, max_norm=max_norm)

    def clip(tensor: jax.Array) -> jax.Array:
        wide = tensor.astype(working_dtype(tensor.dtype))
        return (wide * jnp.minimum(1, max_norm / jnp.sqrt(jnp.square(wide).sum()))).astype(
            tensor.dtype
        )

    return optax.stateless(
        lambda updates, _: jax.tree.map(clip, _reduced(updates, "clip_each_tensor"))
    )


def block_shuffle(
    block_sizes: Any, key: Key | None = None, *, padded: bool = False
) -> optax.GradientTransformation:
    """Flattens each tensor, cuts it into blocks, and puts the blocks in a new random order at each
    step.

    A shuffle is not differentially private. After `dp_aggregate` it is post-processing, and keeps
    that transform's guarantee.

    Guarantee: unless `padded`, each tensor keeps its values, and all orders of its blocks are
    equally likely. A short last block moves like any other.

    Args:
        block_sizes: an int, or a pytree of ints like the parameters.
        key: as for `add_gaussian_noise`.
        padded: as in the author's code, fill the last block with zeros, shuffle, and cut the end
            off. That drops real values.

    Returns:
        An optax transform.

    Example:
        >>> shuffle = block_shuffle(2, key=0)
        >>> sorted(shuffle.update(jnp.arange(5.0), shuffle.init(None))[0].tolist())
        [0.0, 1.0, 2.0, 3.0, 4.0]
    """
    spread_block_sizes(block_sizes, block_sizes)  # checks them

    def init(params: optax.Params) -> ShuffleState:
        return ShuffleState(stream_key(key, Stream.SHUFFLE), jnp.zeros((), jnp.int32))

    def update(
        updates: Any, state: ShuffleState, params: optax.Params | None = None
    ) -> tuple[Any, ShuffleState]:
        tensors, structure = jax.tree.flatten(_reduced(updates, "block_shuffle"))
        sizes = jax.tree.leaves(spread_block_sizes(block_sizes, updates))
        step_key = jax.random.wrap_key_data(
            subkey(state.key, state.count, purpose=0), impl="threefry2x32"
        )
        keys = jax.random.split(step_key, len(tensors))
        shuffle = _shuffle_padded if padded else _shuffle
        shuffled = [
            shuffle(tensor.ravel(), size, key).reshape(tensor.shape)
            if size < tensor.size
            else tensor
            for tensor, size, key in zip(tensors, sizes, keys, strict=True)
        ]
        return jax.tree.unflatten(structure, shuffled), ShuffleState(state.key, state.count + 1)

    return optax.GradientTransformation(init, update)


def _reduced(updates: Any, name: str) -> Any:
    if isinstance(updates, PerExampleGrads):
        raise InputError(
            f"{name} works on the batch's gradient. "
            "Put mean_over_examples or dp_aggregate before it."
        )
    return jax.tree.map(jnp.asarray, updates)


@jax.jit(static_argnums=1)
def _shuffle(values: jax.Array, size: int, key: jax.Array) -> jax.Array:
    if len(values) >= 2**31:
        raise InputError(
            f"A tensor of {len(values):,} elements is too large to shuffle. Split it under 2**31."
        )
    count, rest = divmod(len(values), size)
    order_key, place_key = jax.random.split(key)
    whole = (
        values[: count * size]
        .reshape(count, size)[jax.random.permutation(order_key, count)]
        .ravel()
    )
    if not rest:
        return whole
    start = jax.random.randint(place_key, (), 0, count + 1, jnp.int32) * size
    before = jnp.arange(len(values), dtype=jnp.int32) < start
    parted = jnp.where(before, jnp.pad(whole, (0, rest)), jnp.pad(whole, (rest, 0)))
    return jax.lax.dynamic_update_slice_in_dim(parted, values[count * size :], start, 0)


def _shuffle_padded(values: jax.Array, size: int, key: jax.Array) -> jax.Array:
    filled = jnp.pad(values, (0, math.ceil(len(values) / size) * size - len(values)))
    return _shuffle(filled, size, key)[: len(values)]
