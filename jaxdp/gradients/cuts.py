"""Moves a slice or a flip of a gradient one equation earlier, towards the factors of its product.

Weights that are concatenated before use, as an LSTM's gates are, get a slice of one product each.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.extend import core

from jaxdp.gradients.products import NotFactoredError, other_axes
from jaxdp.gradients.program import Atom

# A slice for each axis. All of them flip or keep, or else all have bounds or keep.
Cut: TypeAlias = list[slice]

CUTS = ("slice", "split", "rev")
_WHOLE, _FLIP = slice(None), slice(None, None, -1)
_ELEMENTWISE = ("add", "add_any", "sub", "neg", "mul", "div", "convert_element_type")


def moved_earlier(
    equation: core.JaxprEqn, output: Atom, maker: core.JaxprEqn
) -> Callable[..., jax.Array]:
    """`output` as a function of the operands of `maker`, which made what `equation` cuts."""
    cut, name, params = _cut_of(equation, output), maker.primitive.name, dict(maker.params)
    avals: list[Any] = [atom.aval for atom in maker.invars]
    cuts = [[_WHOLE] * aval.ndim for aval in avals]
    whole: Any = equation.invars[0].aval
    if name in _ELEMENTWISE and all(aval.shape in ((), whole.shape) for aval in avals):
        cuts = [cut if aval.ndim else [] for aval in avals]
    elif name == "transpose":
        for axis, part in zip(params["permutation"], cut, strict=True):
            cuts[0][axis] = part
    elif name == "dot_general":
        for own, aval, summed, blocks in zip(
            cuts, avals, *params["dimension_numbers"], strict=True
        ):
            free = other_axes(aval.ndim, summed, blocks)
            parts = (
                cut[: len(blocks) + len(free)]
                if own is cuts[0]
                else cut[: len(blocks)] + cut[len(cut) - len(free) :]
            )
            for axis, part in zip([*blocks, *free], parts, strict=True):
                own[axis] = part
    elif name == "conv_general_dilated" and _flips_space(cut, params["dimension_numbers"].out_spec):
        params["padding"] = _flip_convolution(cut, cuts, avals, params)
    else:
        raise NotFactoredError(f"it comes from {equation.primitive.name}")
    return lambda *operands: maker.primitive.bind(*map(_apply, operands, cuts), **params)


def _cut_of(equation: core.JaxprEqn, output: Atom) -> Cut:
    params, axes = equation.params, range(output.aval.ndim)
    if equation.primitive.name == "rev":
        return [_FLIP if axis in params["dimensions"] else _WHOLE for axis in axes]
    if equation.primitive.name == "slice":
        return list(
            map(
                slice,
                params["start_indices"],
                params["limit_indices"],
                params["strides"] or [1] * len(axes),
            )
        )
    index = equation.outvars.index(output)
    start = int(sum(params["sizes"][:index]))
    return [
        slice(start, start + int(params["sizes"][index])) if axis == params["axis"] else _WHOLE
        for axis in axes
    ]


def _apply(array: jax.Array, cut: Cut) -> jax.Array:
    if _FLIP in cut:
        return lax.rev(array, [axis for axis, part in enumerate(cut) if part == _FLIP])
    if all(part == _WHOLE for part in cut):
        return array
    return lax.slice(array, *zip(*map(slice.indices, cut, array.shape), strict=True))


def _flips_space(cut: Cut, spec: Sequence[int]) -> bool:
    return _FLIP in cut and cut[spec[0]] == cut[spec[1]] == _WHOLE


def _flip_convolution(
    cut: Cut, cuts: list[Cut], avals: list[Any], params: dict[str, Any]
) -> tuple[Any, ...]:
    """Flips both operands in `cuts`, and gives the padding that makes the last window the first."""
    padding = list(params["padding"])
    for index, (*inputs, output) in enumerate(
        zip(*(spec[2:] for spec in params["dimension_numbers"]), strict=True)
    ):
        if cut[output] == _FLIP:
            gaps = params["lhs_dilation"][index], params["rhs_dilation"][index]
            image, window = (
                (aval.shape[axis] - 1) * gap
                for aval, axis, gap in zip(avals, inputs, gaps, strict=True)
            )
            low, high = padding[index]
            padding[index] = (
                high - (image + low + high - window) % params["window_strides"][index],
                low,
            )
            cuts[0][inputs[0]] = cuts[1][inputs[1]] = _FLIP
    return tuple(padding)
