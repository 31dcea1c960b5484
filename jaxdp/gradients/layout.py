"""Where the elements of a reshaped and transposed array sit in their parameter.

An element's row-major position is a mixed-radix number. Each of its digits has a size, and a
stride in the flattened parameter. A reshape regroups the digits and a transpose reorders them.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np


class Digit(NamedTuple):
    size: int
    stride: int


Digits: TypeAlias = tuple[Digit, ...]


def join(parts: Iterable[Digits]) -> Digits:
    """Concatenates digits into their shortest form, so that equal placements compare equal."""
    joined: list[Digit] = []
    for digit in (digit for part in parts for digit in part if digit.size != 1):
        if joined and joined[-1].stride == digit.size * digit.stride:
            digit = Digit(joined.pop().size * digit.size, digit.stride)
        joined.append(digit)
    return tuple(joined)


def split(digits: Digits, shape: Sequence[int]) -> list[Digits] | None:
    """The digits of each axis of `shape`, or None where an axis ends inside a digit."""
    pending = list(reversed(digits))
    axes = []
    for length in shape:
        axis = []
        while length > 1:
            size, stride = pending.pop()
            if length % size == 0:
                axis.append(Digit(size, stride))
                length //= size
            elif size % length == 0:
                axis.append(Digit(length, stride * (size // length)))
                pending.append(Digit(size // length, stride))
                length = 1
            else:
                return None
        axes.append(tuple(axis))
    return axes


@dataclasses.dataclass(frozen=True)
class Layout:
    """A parameter seen as a stack of matrices, of shape (blocks, rows, columns)."""

    blocks: Digits
    rows: Digits
    columns: Digits

    @classmethod
    def flat(cls, size: int) -> "Layout":
        return cls((), (), join([(Digit(size, 1),)]))

    @classmethod
    def of_stack(cls, shape: Sequence[int]) -> "Layout":
        """For an array in its own order, with a block for each entry of its first axis."""
        columns, size = shape[-1], math.prod(shape[1:])
        digits = Digit(shape[0], size), Digit(size // columns, columns), Digit(columns, 1)
        return cls(*(join([(digit,)]) for digit in digits))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(
            math.prod(digit.size for digit in part)
            for part in (self.blocks, self.rows, self.columns)
        )

    def transposed(self) -> "Layout":
        return Layout(self.blocks, self.columns, self.rows)

    def is_column_major(self) -> bool:
        return bool(self.rows and self.columns) and self.rows[-1].stride < self.columns[-1].stride

    def of_one_layer(self, layers: int) -> "Layout":
        """Of the right shape. It places nothing in the parameter."""
        return dataclasses.replace(self, blocks=Layout.flat(self.shape[0] // layers).columns)

    def to_parameter(self, matrices: jax.Array, shape: Sequence[int]) -> jax.Array:
        sizes, order = self._sizes_and_order()
        return matrices.reshape(sizes).transpose(order).reshape(shape)

    def _sizes_and_order(self) -> tuple[list[int], list[int]]:
        digits = self.blocks + self.rows + self.columns
        return [digit.size for digit in digits], np.argsort(
            [-digit.stride for digit in digits]
        ).tolist()

    def from_digits(self, array: jax.Array, digits: Digits) -> jax.Array:
        """Rearranges `array`, whose elements are placed by `digits`, as this layout's matrices."""
        parameter = Layout((), (), digits).to_parameter(array, (-1,))
        sizes, order = self._sizes_and_order()
        return (
            parameter.reshape([sizes[axis] for axis in order])
            .transpose(np.argsort(order))
            .reshape(self.shape)
        )
