"""The number format that a leaf's factors are kept and multiplied in.

Tensor cores multiply narrow numbers exactly, and add the products in float32. So a factor is
rounded to the model's own format once, and the product of the rounded factors *is* the example's
gradient: no bound needs to cover that step.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdp.gradients import rounding


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    digits: int | None  # of the significand, in bits. None leaves factors in float32 or float64.

    @property
    def is_narrow(self) -> bool:
        return self.digits is not None

    def storage(self, working: DTypeLike) -> jnp.dtype:
        return jnp.dtype(jnp.bfloat16 if self == BFLOAT16 else working)

    def round(self, values: jax.Array) -> jax.Array:
        """XLA may skip a cast that it takes for a loss of precision, but never
        `reduce_precision`.
        """
        if self.digits is None or values.dtype == jnp.bfloat16:
            return values
        return lax.reduce_precision(values, 8, self.digits - 1).astype(self.storage(values.dtype))

    def einsum(self, subscripts: str, first: jax.Array, second: jax.Array) -> jax.Array:
        """Of two arrays in this format. The result is float32 or wider."""
        if self.digits is None or first.dtype == jnp.float64:
            return rounding.einsum(subscripts, first, second)
        return jnp.einsum(
            subscripts, first, second, precision="default", preferred_element_type=jnp.float32
        )

    def scaled(self, factor: jax.Array, scale: jax.Array) -> list[jax.Array]:
        """Arrays in this format that add up to each row of `factor` times its `scale`, within
        `scaling_error`.

        One rounding to bfloat16 would need a margin of 9% of the norm at 512 positions. A second
        array holds the rest.
        """
        if self.digits is None or factor.dtype == jnp.float64:
            return [rounding.times(factor, scale)]
        # Both parts must see the same scale, which the compiler might otherwise work out twice.
        exact = rounding.times(widen(factor), lax.optimization_barrier(scale))
        high = lax.reduce_precision(exact, 8, self.digits - 1)
        return [high.astype(factor.dtype), self.round(exact - high)]

    @property
    def scaling_error(self) -> float:
        """Relative to each entry, beyond the rounding of the multiplication itself."""
        return 0.0 if self.digits is None else 2.0 ** (-2 * self.digits)

    def product_error(self, length: int, dtype: DTypeLike) -> float:
        """Of a sum of `length` products, relative to the sum of their sizes.

        Tensor cores truncate where they should round (Fasi et al. 2021), which doubles each
        addition's error.
        """
        return rounding.chain_error(
            length * (2 if self.is_narrow or jax.default_backend() == "tpu" else 1), dtype
        )


FULL, TF32, BFLOAT16 = Format("full precision", None), Format("TF32", 11), Format("bfloat16", 8)


def widen(values: jax.Array) -> jax.Array:
    return values.astype(rounding.working_dtype(values.dtype))


def of_product(dtypes: Iterable[Any], precision: Any) -> Format:
    """The format that this back end multiplies such operands in.

    A CPU has no fast one but float32.
    """
    dtypes, backend = set(map(jnp.dtype, dtypes)), jax.default_backend()
    if backend not in ("gpu", "tpu") or jnp.dtype(jnp.float64) in dtypes:
        return FULL
    if dtypes == {jnp.dtype(jnp.bfloat16)}:
        return BFLOAT16
    if precision not in (None, lax.Precision.DEFAULT, (lax.Precision.DEFAULT,) * 2):
        return FULL
    if backend == "gpu":
        return TF32  # which also holds float16 exactly, with room to scale it
    return FULL if jnp.dtype(jnp.float16) in dtypes else BFLOAT16


def widest(formats: Iterable[Format]) -> Format:
    return min(formats, key=(FULL, TF32, BFLOAT16).index, default=FULL)
