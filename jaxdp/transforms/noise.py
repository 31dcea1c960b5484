"""Gaussian noise as an optax transform."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxdp.errors import InputError, require_non_negative
from jaxdp.gradients.per_example import PerExampleGrads
from jaxdp.gradients.rounding import working_dtype
from jaxdp.transforms.checks import check_settings
from jaxdp.transforms.gaussian import is_secure, standard_normals
from jaxdp.transforms.keys import Key, Stream, guarded_key, secured

_GRID_BITS = 8

Draw: TypeAlias = Callable[[jax.Array, jax.Array, Sequence[jax.Array]], list[jax.Array]]


class NoiseState(NamedTuple):
    """Secret: whoever holds `key` can subtract the noise."""

    key: jax.Array
    count: jax.Array  # type: ignore[assignment]  # optax's usual name, though tuples have a `count`


def add_gaussian_noise(
    stddev: float, key: Key | None = None, *, secure: bool = True
) -> optax.GradientTransformation:
    """Adds N(0, stddev²) to every element, and returns float32 or wider.

    Guarantee: the noise is independent between elements, leaves and steps and, without a `key`,
    between calls of `init`.

    Args:
        stddev: the noise's standard deviation.
        key: a JAX key, an integer seed or eight uint32 words, for a repeatable run. Whoever knows
            or guesses it can remove the noise, and a JAX key or a seed has 64 bits at most. By
            default `init` takes 256 bits from the operating system.
        secure: draw from ChaCha12, and round each noisy value to a grid of about stddev / 256, so
            that its last bits say nothing of the input. False is for simulations: ChaCha8, 64 bits
            and no grid.

    Returns:
        An optax transform. Its state holds the key, so keep it secret.

    Example:
        >>> noise = jaxdp.add_gaussian_noise(2.0, key=0)
        >>> noisy, _ = noise.update(jnp.zeros(10_000), noise.init(None))
        >>> round(float(noisy.std()), 1)
        2.0
    """
    check_settings(require_non_negative, stddev=stddev)

    def update(
        updates: Any, state: NoiseState, params: optax.Params | None = None
    ) -> tuple[Any, NoiseState]:
        if isinstance(updates, PerExampleGrads):
            raise InputError(
                "Noise belongs on the sum. Put clip_and_sum before add_gaussian_noise in the chain."
            )
        updates = jax.tree.map(jnp.asarray, updates)
        normals, state = draw_normals(updates, state)
        return add_noise(updates, normals, stddev, state), state

    return optax.GradientTransformation(lambda _: start_noise(secured(key, secure)), update)


def start_noise(key: Key | None) -> NoiseState:
    return NoiseState(guarded_key(key, Stream.NOISE), jnp.zeros((), jnp.int32))


def draw_normals(
    like: Any, state: NoiseState, draw: Draw = standard_normals
) -> tuple[Any, NoiseState]:
    leaves, structure = jax.tree.flatten(like)
    normals = draw(state.key, state.count, leaves)
    return jax.tree.unflatten(structure, normals), NoiseState(state.key, state.count + 1)


def add_noise(tree: Any, normals: Any, stddev: Any, state: NoiseState) -> Any:
    def add(leaf: jax.Array, normal: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise InputError(
                f"Cannot add noise to a {leaf.dtype} leaf. Leave constant leaves as None."
            )
        dtype = working_dtype(leaf.dtype)
        noisy = leaf.astype(dtype) + jnp.asarray(stddev, dtype) * normal.astype(dtype)
        return _on_grid(noisy, jnp.asarray(stddev, dtype)) if is_secure(state.key) else noisy

    return jax.tree.map(add, tree, normals)


def _on_grid(noisy: jax.Array, stddev: jax.Array) -> jax.Array:
    """Which floats a sum can reach depends on the input (Mironov 2012).

    Any input reaches all of this grid.
    """
    spacing = jnp.ldexp(jnp.ones_like(stddev), jnp.frexp(stddev)[1] - 1 - _GRID_BITS)
    rounded = jnp.round(noisy / spacing) * spacing
    return jnp.where((stddev > 0) & jnp.isfinite(rounded), rounded, noisy)
