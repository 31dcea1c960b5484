"""Keeps examples apart where a primitive's own rule for `vmap` would not.

A kernel that was written for a batch may sum a shared operand's gradient over it, as cuDNN's
attention does for its bias. That result leaves `vmap` unbatched, so every example would be given
the whole batch's gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from jaxdp.gradients import experts

# JAX's own operations, whose rules are right. The bodies of its loops and calls are still searched.
_TRUSTED = {
    value.name
    for module in (jax.lax, primitives)
    for value in vars(module).values()
    if isinstance(value, core.Primitive)
} | {"custom_linear_solve", "random_unwrap", "random_wrap", "shard_map"}


def separated(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """The same program, in which every result that reads a batched operand is batched."""
    equations = list(map(_separated_equation, jaxpr.eqns))
    return jaxpr if _same(equations, jaxpr.eqns) else jaxpr.replace(eqns=equations)


def call_separated(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, for use inside a `vmap` over examples or clients."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = jax.core.eval_jaxpr(
        separated(traced.jaxpr), traced.consts, *jax.tree.leaves(arguments)
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _separated_equation(equation: core.JaxprEqn) -> core.JaxprEqn:
    if equation.primitive.name in _TRUSTED:
        params = {name: _separated_param(value) for name, value in equation.params.items()}
        return (
            equation
            if _same(params.values(), equation.params.values())
            else equation.replace(params=params)
        )
    if equation.effects or not equation.invars:  # an effect must not happen twice
        return equation
    avals = [atom.aval for atom in equation.invars]
    (call,) = jax.make_jaxpr(_guarded(equation))(*avals).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def _separated_param(value: Any) -> Any:
    if isinstance(value, core.Jaxpr):
        return separated(value)
    if isinstance(value, core.ClosedJaxpr):
        inner = separated(value.jaxpr)
        return value if inner is value.jaxpr else core.ClosedJaxpr(inner, value.consts)
    if isinstance(value, tuple) and not _same(parts := list(map(_separated_param, value)), value):
        return getattr(value, "_make", tuple)(parts)
    return value


def _same(new: Any, old: Any) -> bool:
    """What is unchanged keeps its identity, by which JAX caches its work."""
    return all(one is other for one, other in zip(new, old, strict=True))


def _as_function(equation: core.JaxprEqn) -> Callable[..., list[Any]]:
    inputs, outputs = (
        [core.Var(atom.aval) for atom in atoms] for atoms in (equation.invars, equation.outvars)
    )
    debug_info = jax.make_jaxpr(lambda: None)().jaxpr.debug_info._replace(
        arg_names=None, result_paths=None
    )
    alone = core.Jaxpr(
        [],
        inputs,
        outputs,
        [equation.replace(invars=[*inputs], outvars=outputs)],
        debug_info=debug_info,
    )
    return lambda *operands: jax.core.eval_jaxpr(alone, [], *operands)


def _guarded(equation: core.JaxprEqn) -> Callable[..., list[Any]]:
    """Under `vmap`, the results that its rule leaves unbatched or refuses are computed an example
    at a time.

    The compiler drops that loop if nothing reads them, as with the gradient of a constant mask.
    """
    function = _as_function(equation)
    guarded = jax.custom_batching.custom_vmap(function)

    @guarded.def_vmap
    def rule(size: int, batched: Sequence[bool], *operands: Any) -> tuple[list[Any], list[bool]]:
        def of_rows(run: Callable[..., list[Any]], rows: list[Any]) -> list[Any]:
            remaining = iter(rows)
            return run(
                *(next(remaining) if own else x for x, own in zip(operands, batched, strict=True))
            )

        rows = [x for x, own in zip(operands, batched, strict=True) if own]
        if experts.maps_rows(equation) and not batched[1]:
            product = functools.partial(
                call_separated, functools.partial(equation.primitive.bind, **equation.params)
            )
            return [experts.over_examples(product, size, batched, *operands)], [True]
        try:
            results, kept = _vmap_and_see(functools.partial(of_rows, function), rows, size)
        # cuDNN's attention raises these, for a mask of each example's.
        except (NotImplementedError, TypeError, ValueError):
            results, kept = [None] * len(equation.outvars), [False] * len(equation.outvars)
        if not all(kept):
            again = jax.lax.map(functools.partial(of_rows, guarded), rows)
            results = [
                first if own else second
                for first, second, own in zip(results, again, kept, strict=True)
            ]
        return results, [True] * len(results)

    return guarded


def _vmap_and_see(
    function: Callable[..., list[Any]], rows: list[Any], size: int
) -> tuple[list[Any], list[bool]]:
    """`vmap(function)(rows)`, and which of its results were batched."""
    seen: list[bool] = []

    def watched(index: jax.Array, row: list[Any]) -> list[Any]:
        results = function(row)
        seen.extend(are_batched(results, index))
        return results

    return jax.vmap(watched)(jnp.arange(size), rows), seen


def are_batched(arrays: list[Any], mapped: jax.Array) -> list[bool]:
    """Which arrays the innermost `vmap` has a row of for each example, as it has of `mapped`."""
    seen: list[bool] = []
    watch = jax.custom_batching.custom_vmap(lambda mapped, _: mapped)

    @watch.def_vmap
    def rule(_: int, batched: Sequence[Any], mapped: jax.Array, __: Any) -> tuple[jax.Array, bool]:
        seen.extend(batched[1])
        return mapped, True

    watch(mapped, arrays)  # which calls the rule even if none of the arrays is batched
    return seen
