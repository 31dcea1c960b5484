"""Finds batch norm in one example's traced loss, whichever library wrote it.

Over a batch of one it raises nothing and trains another model: after a dense layer, its output is a
constant.
"""

import re
from collections.abc import Iterator, Sequence

from jax.extend import core

from jaxdp.errors import InputError
from jaxdp.gradients.program import Atom, Program, variables

_ROOTS = {"rsqrt", "sqrt", "pow"}
# What may lie between a layer's input, its moments, and the root of its variance.
_ARITHMETIC = {
    "abs",
    "add",
    "div",
    "integer_pow",
    "max",
    "mul",
    "neg",
    "select_n",
    "square",
    "stop_gradient",
    "sub",
}
_RESHAPING = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze"}
_LAYER = re.compile(r"BatchNorm(alization)?(\d[dD])?\.")


def refuse_batch_norm(program: Program, example: Sequence[Atom], results: Sequence[Atom]) -> None:
    """Raises if `results` depend on the example through a normalisation by a batch's statistics."""
    varying = variables(example)
    makers: dict[core.Var, core.JaxprEqn] = {}
    for equation in _leading_to(program, results):
        if varying.isdisjoint(variables(equation.invars)):
            continue
        if equation.primitive.name in _ROOTS and (sums := _moments(equation, makers)):
            _check(equation, sums)
        for jaxpr in core.jaxprs_in_params(equation.params):
            body = Program.flatten(core.ClosedJaxpr(jaxpr, [None] * len(jaxpr.constvars)))
            # A branch's index and a loop condition's constants come first, so the rest line up from
            # the end.
            pairs = zip(reversed(body.inputs), reversed(equation.invars), strict=False)
            refuse_batch_norm(
                body,
                [inner for inner, outer in pairs if variables([outer]) & varying],
                body.outputs,
            )
        varying.update(equation.outvars)
        makers |= dict.fromkeys(equation.outvars, equation)


def _leading_to(program: Program, results: Sequence[Atom]) -> Iterator[core.JaxprEqn]:
    live, kept = variables(results), []
    for equation in reversed(program.equations):
        if not live.isdisjoint(equation.outvars):
            kept.append(equation)
            live |= variables(equation.invars)
    return reversed(kept)


def _moments(root: core.JaxprEqn, makers: dict[core.Var, core.JaxprEqn]) -> core.JaxprEqn | None:
    """If `root` is of a variance, the sum that gives its mean.

    A plain length has only a sum of squares.
    """
    for outer in (nearest := _sums_behind(root, makers)):
        if _is_square(outer.invars[0], makers):
            # Either E[x²] − E[x]², or E[(x − E[x])²].
            for other in nearest + _sums_behind(outer, makers):
                if _extent(other) == _extent(outer) and not _is_square(other.invars[0], makers):
                    return other
    return None


def _sums_behind(
    equation: core.JaxprEqn, makers: dict[core.Var, core.JaxprEqn]
) -> list[core.JaxprEqn]:
    found, pending = [], [equation]
    seen: set[core.Var] = set()
    while pending:
        for atom in variables(pending.pop().invars) - seen:
            seen.add(atom)
            name = makers[atom].primitive.name if atom in makers else None
            if name == "reduce_sum":
                found.append(makers[atom])
            elif name in _ARITHMETIC or name in _RESHAPING:
                pending.append(makers[atom])
    return found


def _is_square(atom: Atom, makers: dict[core.Var, core.JaxprEqn]) -> bool:
    if not isinstance(atom, core.Var) or atom not in makers:
        return False
    maker = makers[atom]
    name, operands = maker.primitive.name, maker.invars
    if name == "square" or (name, maker.params.get("y")) == ("integer_pow", 2):
        return True
    if name == "mul" and operands[0] is operands[1]:
        return True
    masks = name in ("mul", "select_n") or name in _RESHAPING
    return masks and any(_is_square(operand, makers) for operand in operands)


def _extent(total: core.JaxprEqn) -> tuple[tuple[int, ...], tuple[int, ...]]:
    summed: Atom = total.invars[0]
    return summed.aval.shape, tuple(total.params["axes"])


def _spans_batch(shape: tuple[int, ...], axes: tuple[int, ...]) -> bool:
    """Batch norm averages over a batch axis, here of length 1, and keeps the channels.

    Other norms keep the batch.
    """
    kept = [axis for axis, length in enumerate(shape) if axis not in axes and length > 1]
    last = len(shape) - 1
    if shape[:1] == (1,):
        return 0 in axes and kept in ([1], [last])
    # Under a vmap over views, or a user's rows.
    return last in kept and [shape[axis] for axis in axes] == [1]


def _check(root: core.JaxprEqn, total: core.JaxprEqn) -> None:
    shape, axes = _extent(total)
    # With no batch axis to see, only the layer's class tells it from instance norm.
    callers = getattr(root.source_info.traceback, "frames", ())
    if _spans_batch(shape, axes) or any(_LAYER.match(frame.function_name) for frame in callers):
        scopes = re.sub(r"\w+\(|\)", "", str(root.source_info.name_stack)).strip("/")
        raise InputError(
            f"{f'Layer {scopes!r}' if scopes else 'A layer'} is batch norm in training mode: it "
            "takes the mean and "
            f"variance over axes {axes} of an array of shape {shape}. "
            "Each example is a batch of one here, so the "
            "layers before it would get a zero or wrong gradient. "
            "Use group norm or layer norm instead, or freeze "
            "the statistics: training=False in Keras, use_running_average=True in Flax."
        )
