"""Recognises the equations that form a weight's gradient, and reads their operands as factors."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdp.gradients import experts, formats
from jaxdp.gradients.factors import Left, Matrix, OneHot, Patches, Routed, Window
from jaxdp.gradients.layout import Digits, Layout, join, split
from jaxdp.gradients.program import Atom


class NotFactoredError(Exception):
    """A gradient has no factored form that we know. The message says what was in the way."""


@dataclasses.dataclass(frozen=True)
class Product:
    """A use of a weight, found in the program. `read` turns its operands' values into factors."""

    kind: str
    layout: Layout
    positions: int
    operands: tuple[Atom, ...]
    read: Callable[..., tuple[Left, jax.Array]]
    format: formats.Format | None = None  # that the model multiplies in. A lookup has none.
    scalars: tuple[tuple[Atom, int], ...] = ()  # each multiplies the product, raised to ±1
    experts: int = 1  # that share the rows, of which a position meets one
    # The layers of a scan's stack. They are the first blocks, and the first axis of what is read.
    layers: int | None = None
    is_transposed: bool = False
    # This is about the outermost scan, which may instead use the whole stack in every step.
    has_layer_per_step: bool = False

    def transposed(self) -> "Product":
        """The same matrix product, with its factors' roles exchanged."""

        def read(*operands: jax.Array) -> tuple[Left, jax.Array]:
            left, right = self.read(*operands)
            assert isinstance(left, Matrix)
            return Matrix(right), left.values

        return dataclasses.replace(
            self, layout=self.layout.transposed(), read=read, is_transposed=not self.is_transposed
        )

    def with_scalars_applied(self) -> "Product":
        count = len(self.operands)

        def read(*values: jax.Array) -> tuple[Left, jax.Array]:
            left, right = self.read(*values[:count])
            for (_, power), number in zip(self.scalars, values[count:], strict=True):
                right = formats.widen(right) * formats.widen(number).reshape(()) ** power
            return left, right

        operands = (*self.operands, *(atom for atom, _ in self.scalars))
        return dataclasses.replace(self, operands=operands, scalars=(), read=read)

    def only_if(self, condition: Atom) -> "Product":
        """Zero unless the boolean `condition` holds, even if the factors are then not finite."""
        whole = self.with_scalars_applied()

        def read(holds: jax.Array, *operands: jax.Array) -> tuple[Left, jax.Array]:
            return jax.tree.map(lambda array: jnp.where(holds, array, 0), whole.read(*operands))

        return dataclasses.replace(whole, operands=(condition, *whole.operands), read=read)


Recognizer: TypeAlias = Callable[[core.JaxprEqn, list[Digits]], Product]


def _grouped(array: jax.Array, *groups: Sequence[int]) -> jax.Array:
    """`array` with each group of axes merged into one."""
    sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return array.transpose([axis for group in groups for axis in group]).reshape(sizes)


def other_axes(rank: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in group for group in taken)]


def matrix_product(equation: core.JaxprEqn, axes: list[Digits]) -> Product:
    (left_summed, right_summed), (left_blocks, right_blocks) = equation.params["dimension_numbers"]
    left, right = _avals(equation)
    left_free = other_axes(left.ndim, left_summed, left_blocks)
    right_free = other_axes(right.ndim, right_summed, right_blocks)
    rows_start, columns_start = len(left_blocks), len(left_blocks) + len(left_free)

    def read(left: jax.Array, right: jax.Array) -> tuple[Left, jax.Array]:
        return (
            Matrix(_grouped(left, left_blocks, left_summed, left_free)),
            _grouped(right, right_blocks, right_summed, right_free),
        )

    layout = Layout(
        join(axes[:rows_start]), join(axes[rows_start:columns_start]), join(axes[columns_start:])
    )
    positions = math.prod(left.shape[axis] for axis in left_summed)
    return Product("matmul", layout, positions, tuple(equation.invars), read, _format(equation))


def ragged_product(equation: core.JaxprEqn, axes: list[Digits]) -> Product:
    """The gradient of the weights of `lax.ragged_dot`."""
    numbers = equation.params["ragged_dot_dimension_numbers"]
    (inputs, cotangents, sizes) = _avals(equation)
    (left_summed, right_summed), (blocks, _) = numbers.dot_dimension_numbers
    is_usual = (*numbers.lhs_ragged_dimensions, *left_summed, *right_summed, *blocks) == (0, 0, 0)
    if not is_usual or (inputs.ndim, cotangents.ndim, sizes.ndim) != (2, 2, 1):
        raise NotFactoredError("it comes from a ragged product with batch axes")

    def read(inputs: jax.Array, cotangents: jax.Array, sizes: jax.Array) -> tuple[Left, jax.Array]:
        chosen = experts.expert_of_each_row(sizes, len(inputs))
        inputs, cotangents = (
            jnp.where((chosen < len(sizes))[:, None], rows, 0) for rows in (inputs, cotangents)
        )
        return Routed(inputs, chosen, len(sizes)), cotangents[None]

    layout, operands = Layout((), join(axes[:2]), axes[2]), tuple(equation.invars)
    return Product(
        "experts", layout, inputs.shape[0], operands, read, _format(equation), experts=sizes.size
    )


def convolution(equation: core.JaxprEqn, axes: list[Digits]) -> Product:
    params = equation.params
    if params["feature_group_count"] != 1:
        raise NotFactoredError("it is the input of a grouped convolution")
    input_spec, cotangent_spec, kernel_spec = params["dimension_numbers"]
    if len(kernel_spec) == 2:
        raise NotFactoredError("it comes from a convolution with no spatial axis")
    cotangent, groups = _avals(equation)[1], params["batch_group_count"]
    outputs = split(axes[kernel_spec[1]], (groups, cotangent.shape[cotangent_spec[0]] // groups))
    if outputs is None:
        raise NotFactoredError("a reshape cuts across its groups")
    window = Window(
        kernel=tuple(math.prod(digit.size for digit in axes[axis]) for axis in kernel_spec[2:]),
        positions=tuple(cotangent.shape[axis] for axis in cotangent_spec[2:]),
        kernel_dilation=tuple(params["window_strides"]),
        position_stride=tuple(params["rhs_dilation"]),
        input_dilation=tuple(params["lhs_dilation"]),
        padding=tuple((int(low), int(high)) for low, high in params["padding"]),
        groups=groups,
    )

    def read(inputs: jax.Array, cotangents: jax.Array) -> tuple[Left, jax.Array]:
        patches = Patches(inputs.transpose(*input_spec[1:], input_spec[0]), window)
        rows = _grouped(cotangents, cotangent_spec[1:], cotangent_spec[:1])
        return patches, rows.reshape(len(rows), groups, -1).swapaxes(0, 1)

    layout = Layout(
        outputs[0], join(axes[axis] for axis in (*kernel_spec[2:], kernel_spec[0])), outputs[1]
    )
    positions = cotangent.shape[cotangent_spec[1]] * math.prod(window.positions)
    return Product(
        "convolution", layout, positions, tuple(equation.invars), read, _format(equation)
    )


def scatter(equation: core.JaxprEqn, axes: list[Digits]) -> Product:
    """The gradient of indexing by an array."""
    numbers = equation.params["dimension_numbers"]
    table, _, updates = _avals(equation)
    indexed = numbers.scatter_dims_to_operand_dims
    whole = other_axes(table.ndim, indexed)
    window_axes = dict(
        zip(
            other_axes(table.ndim, numbers.inserted_window_dims),
            numbers.update_window_dims,
            strict=False,
        )
    )
    window = [
        updates.shape[window_axes[axis]] if axis in window_axes else 1 for axis in range(table.ndim)
    ]
    if numbers.operand_batching_dims or window != [
        1 if a in indexed else n for a, n in enumerate(table.shape)
    ]:
        raise NotFactoredError("it comes from a lookup of partial rows")
    lookups = other_axes(updates.ndim, numbers.update_window_dims)
    lengths = tuple(table.shape[axis] for axis in indexed)

    def read(indices: jax.Array, rows: jax.Array) -> tuple[Left, jax.Array]:
        rows = _grouped(rows, (), lookups, numbers.update_window_dims)
        indices = indices.reshape(rows.shape[1], len(indexed)).astype(int)
        if equation.params["mode"] != lax.GatherScatterMode.CLIP:
            in_range = ((indices >= 0) & (indices < jnp.array([lengths]))).all(axis=1)
            rows = jnp.where(in_range[None, :, None], rows, 0)
        return OneHot(
            jnp.ravel_multi_index(tuple(indices.T), lengths, mode="clip"), math.prod(lengths)
        ), rows

    positions = math.prod(updates.shape[axis] for axis in lookups)
    return Product(
        "embedding",
        _table_layout(axes, indexed, whole),
        positions,
        tuple(equation.invars[1:]),
        read,
    )


def dynamic_rows(equation: core.JaxprEqn, axes: list[Digits]) -> Product:
    """The gradient of indexing by a scalar, or of a dynamic slice."""
    table, update = _avals(equation)[:2]
    axis, whole = _sliced_axis(table.shape, update.shape)
    count, length = update.shape[axis], table.shape[axis]

    def read(rows: jax.Array, start: jax.Array) -> tuple[Left, jax.Array]:
        ids = jnp.clip(start.astype(int), 0, length - count) + jnp.arange(count)
        return OneHot(ids, length), _grouped(rows, (), [axis], whole)

    operands = (equation.invars[1], equation.invars[2 + axis])
    return Product("embedding", _table_layout(axes, [axis], whole), count, operands, read)


def static_rows(equation: core.JaxprEqn, axes: list[Digits]) -> Product:
    """The gradient of a static slice, such as the first positions of a position embedding."""
    part, table = _avals(equation)[0], equation.outvars[0].aval
    assert isinstance(table, jax.core.ShapedArray)
    axis, whole = _sliced_axis(table.shape, part.shape)
    edges = equation.params["padding_config"]
    if any(min(edge) < 0 for edge in edges):
        raise NotFactoredError("it comes from a crop")
    low, _, gap = edges[axis]

    def read(rows: jax.Array) -> tuple[Left, jax.Array]:
        ids = int(low) + jnp.arange(part.shape[axis]) * (int(gap) + 1)
        return OneHot(ids, table.shape[axis]), _grouped(rows, (), [axis], whole)

    return Product(
        "embedding",
        _table_layout(axes, [axis], whole),
        part.shape[axis],
        (equation.invars[0],),
        read,
    )


def _avals(equation: core.JaxprEqn) -> list[Any]:
    return [atom.aval for atom in equation.invars]


def _format(equation: core.JaxprEqn) -> formats.Format:
    return formats.of_product(
        (aval.dtype for aval in _avals(equation)[:2]), equation.params["precision"]
    )


def _sliced_axis(table: Sequence[int], part: Sequence[int]) -> tuple[int, list[int]]:
    cut = [axis for axis, length in enumerate(table) if part[axis] != length]
    if len(cut) != 1:
        raise NotFactoredError("it comes from a slice that is not of whole rows")
    return cut[0], other_axes(len(table), cut)


def _table_layout(axes: list[Digits], indexed: Sequence[int], whole: Sequence[int]) -> Layout:
    return Layout((), join(axes[axis] for axis in indexed), join(axes[axis] for axis in whole))
