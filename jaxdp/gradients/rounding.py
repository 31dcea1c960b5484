"""Exact rescaling, and worst-case bounds on rounding error.

The bounds are the classical ones: a sum in which each term passes through at most k roundings
errs by at most k·u times the sum of the terms' magnitudes, for unit roundoff u.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

# Accelerators otherwise multiply float32 matrices in a narrower format.
einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)

# A reduction is a tree with at least this many branches at each level. A GPU adds more than that in
# a row.
_REDUCTION_FAN_IN, _IN_A_ROW_ON_ACCELERATORS = 32, 128


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def times(rows: jax.Array, scale: jax.Array) -> jax.Array:
    """Each row times its scale."""
    return counted(rows, scale) * scale.reshape(-1, *(1,) * (rows.ndim - 1))


def counted(rows: jax.Array, scale: jax.Array) -> jax.Array:
    """Makes the rows whose scale is 0 finite.

    A CPU has done that already, when it measured them.
    """
    return (
        jnp.where(scale.reshape(-1, *(1,) * (rows.ndim - 1)) == 0, 0, rows)
        if on_accelerator()
        else rows
    )


def working_dtype(*dtypes: DTypeLike) -> jnp.dtype:
    """float32, or float64 if any of `dtypes` is."""
    return jnp.dtype(
        jnp.float64 if any(jnp.dtype(dtype) == jnp.float64 for dtype in dtypes) else jnp.float32
    )


def chain_error(roundings: int, dtype: DTypeLike) -> float:
    """The relative error of `roundings` operations in a row, such as a matrix product's sum."""
    return math.expm1(roundings * float(jnp.finfo(dtype).eps) / 2)


def reduction_error(terms: int, dtype: DTypeLike) -> float:
    """The relative error of `jnp.sum` over products. XLA reduces as a tree, not in a row."""
    levels = math.ceil(math.log(max(terms, 1), _REDUCTION_FAN_IN))
    in_a_row = _IN_A_ROW_ON_ACCELERATORS if on_accelerator() else _REDUCTION_FAN_IN
    return chain_error(min(terms, levels * in_a_row) + 1, dtype)


def power_of_two(magnitude: jax.Array) -> jax.Array:
    """The power of two at or below `magnitude`, kept where it and its inverse are normal; 1 for
    0.
    """
    info = jnp.finfo(magnitude.dtype)
    magnitude = jnp.clip(jnp.where(magnitude == 0, 1, magnitude), info.tiny, 1 / info.tiny)
    bits = jax.lax.bitcast_convert_type(magnitude, jnp.dtype(f"int{info.bits}"))
    return jax.lax.bitcast_convert_type(bits >> info.nmant << info.nmant, magnitude.dtype)


def _inverse(power: jax.Array) -> jax.Array:
    """Of a `power_of_two`, from its bits. XLA would give a division a kernel of its own."""
    integer = jnp.dtype(f"int{jnp.finfo(power.dtype).bits}")
    one, bits = (jax.lax.bitcast_convert_type(x, integer) for x in (jnp.ones_like(power), power))
    return jax.lax.bitcast_convert_type(2 * one - bits, power.dtype)


def normalize(values: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Splits each of the chosen `rows` exactly into entries below 4 in size and a power of two.

    A row with an entry that is not finite gets zeros, and NaN as its power. Other rows get 1.
    """
    # XLA's maximum over an axis can skip a NaN.
    sizes = jnp.where(jnp.isnan(values), jnp.inf, jnp.abs(values))
    largest = jnp.where(rows, jnp.max(sizes, tuple(range(1, values.ndim)), initial=0), 1)
    finite, unit = jnp.isfinite(largest), power_of_two(largest)
    column = (-1,) + (1,) * (values.ndim - 1)
    values = jnp.where(finite.reshape(column), values * _inverse(unit).reshape(column), 0)
    return values, jnp.where(finite, jnp.where(largest > 0, unit, 0), jnp.nan)


def lengths(vectors: jax.Array) -> jax.Array:
    """The root of the sum of squares along the last axis, with no overflow or underflow on the
    way.
    """
    unit = power_of_two(vectors.max(axis=-1, keepdims=True))
    return jnp.sqrt(jnp.square(vectors / unit).sum(axis=-1)) * unit[..., 0]
