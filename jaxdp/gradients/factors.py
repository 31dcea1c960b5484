"""The left factors of per-example gradients: explicit matrices, image patches and one-hot rows.

Example b's gradient is leftᵀ · right. Throughout, axes are b (example), g (block), t and s
(position), m (row) and n (column); `right` is always an explicit (b, g, t, n) array.
"""

import dataclasses
import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.gradients.rounding import einsum


def static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """One operand of a matrix product or an einsum."""

    values: jax.Array  # (b, g, t, m)

    def explicit(self) -> jax.Array:
        return self.values

    def form(self, right: jax.Array) -> jax.Array:
        """Each example's product, (b, g, m, n)."""
        return einsum("bgtm,bgtn->bgmn", self.explicit(), right)

    def contract(self, right: jax.Array) -> jax.Array:
        """The sum of the examples' products, (g, m, n)."""
        return einsum("bgtm,bgtn->gmn", self.explicit(), right)

    def project(self, matrices: jax.Array) -> jax.Array:
        """This factor times (g, m, n) matrices, (b, g, t, n)."""
        return einsum("bgtm,gmn->bgtn", self.explicit(), matrices)


@dataclasses.dataclass(frozen=True)
class Window:
    """The geometry of the convolution that computes a kernel's gradient, for each spatial axis."""

    kernel: tuple[int, ...]
    positions: tuple[int, ...]
    kernel_dilation: tuple[int, ...]
    position_stride: tuple[int, ...]
    input_dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Patches(Matrix):
    """A convolution's input, standing for its patches. Rows are ordered (*kernel, channel)."""

    values: jax.Array  # (b, image, *spatial, channel)
    window: Window = static()

    def explicit(self) -> jax.Array:
        window, (size, images, *_, channels) = self.window, self.values.shape
        edges = [(*pad, gap - 1) for pad, gap in zip(window.padding, window.input_dilation, strict=True)]
        padded = lax.pad(self.values, jnp.zeros((), self.values.dtype), [(0, 0, 0), (0, 0, 0), *edges, (0, 0, 0)])
        rank = len(window.kernel)
        starts = np.indices(window.positions, np.int32).reshape(rank, -1).T * np.int32(window.position_stride)
        spans = [(length - 1) * gap + 1 for length, gap in zip(window.kernel, window.kernel_dilation, strict=True)]
        numbers = lax.GatherDimensionNumbers((0, 1, *range(3, rank + 4)), (), tuple(range(2, rank + 2)))
        patches = lax.gather(padded, starts, numbers, (size, images, *spans, channels), mode="promise_in_bounds")
        patches = lax.slice(patches, (0,) * patches.ndim, patches.shape, (1, 1, 1, *window.kernel_dilation, 1))
        return patches.reshape(size, 1, -1, math.prod(window.kernel) * channels)

    def contract(self, right: jax.Array) -> jax.Array:
        window, rank = self.window, len(self.window.kernel)
        spatial = tuple(range(1, rank + 1))
        channels_last = (rank + 1, 0, *spatial)
        kernel = lax.conv_general_dilated(
            self.values.reshape(-1, *self.values.shape[2:]),
            right.reshape(-1, *window.positions, right.shape[-1]),
            window.kernel_dilation,
            window.padding,
            window.input_dilation,
            window.position_stride,
            lax.ConvDimensionNumbers(channels_last, channels_last, (rank, rank + 1, *range(rank))),
            precision=lax.Precision.HIGHEST,
        )
        return kernel.reshape(1, -1, right.shape[-1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OneHot:
    """The rows of a table that an example looked up."""

    ids: jax.Array  # (b, t), all in range
    rows: int = static()

    def form(self, right: jax.Array) -> jax.Array:
        return jax.vmap(self._scatter)(self.ids, right[:, 0])

    def contract(self, right: jax.Array) -> jax.Array:
        return self._scatter(self.ids, right[:, 0])

    def project(self, matrices: jax.Array) -> jax.Array:
        return matrices[0][self.ids][:, None]

    def _scatter(self, ids: jax.Array, values: jax.Array) -> jax.Array:
        return jnp.zeros((self.rows, values.shape[-1]), values.dtype).at[ids].add(values)[None]


Left: TypeAlias = Matrix | OneHot


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Term:
    """One use of a weight. Example b's share of the gradient is scale[b] · leftᵀ · right."""

    left: Left
    right: jax.Array
    scale: jax.Array

    def scaled_right(self) -> jax.Array:
        return self.right * self.scale[:, None, None, None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Offset:
    """A share that differs between examples only by a number, as weight decay's does."""

    matrices: jax.Array  # (g, m, n)
    scale: jax.Array  # (b,)


def position_gram(first: Left, second: Left, dtype: jnp.dtype) -> jax.Array:
    """Inner products between two left factors' positions within each example, (b, g, t, s)."""
    if isinstance(first, OneHot) and isinstance(second, OneHot):
        return (first.ids[:, None, :, None] == second.ids[:, None, None, :]).astype(dtype)
    if isinstance(first, OneHot):
        return position_gram(second, first, dtype).swapaxes(-1, -2)
    if isinstance(second, OneHot):
        return jax.vmap(lambda values, ids: values[..., ids])(first.explicit(), second.ids)
    return einsum("bgtm,bgsm->bgts", first.explicit(), second.explicit())
