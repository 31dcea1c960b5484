"""A scan over a batch that writes its stacked outputs over the stacked inputs that it has just used
up.

A backward pass reads a stack of each activation, and gives a stack of each cotangent, often of the
same shape. XLA would hold both. Recycled, the factors take next to no memory beyond the plain
step's.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


@dataclasses.dataclass(frozen=True)
class Scan:
    """`step(constants, carries, rows)` gives the next carries and a row of each output.

    All are lists of arrays.
    """

    step: Callable[..., tuple[list[Any], list[Any]]]
    options: dict[str, Any]  # for `lax.scan`

    def __call__(
        self, constants: list[Any], carries: list[Any], stacks: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        return lax.scan(
            lambda carry, rows: self.step(constants, carry, rows), carries, stacks, **self.options
        )


def recycling(
    scan: Scan, is_spare: Sequence[bool], sources: Sequence[Sequence[bool]]
) -> Callable[..., Any]:
    """`scan`, for use under `vmap`.

    `is_spare` marks the stacks that nothing reads afterwards. `sources` marks, for each carry, the
    inputs that one step works it out from.
    """
    scan = Scan(jax.jit(scan.step), scan.options)  # to trace it once
    function = jax.custom_batching.custom_vmap(scan.__call__)

    @function.def_vmap
    def _(
        size: int, batched: Any, constants: list[Any], carries: list[Any], stacks: list[Any]
    ) -> tuple[Any, Any]:
        own_carries = _batched_carries(batched, sources)
        starts = zip(carries, batched[1], own_carries, strict=True)
        carries = [
            jnp.broadcast_to(x, (size, *x.shape)) if own and not was else x
            for x, was, own in starts
        ]
        stacks = [
            stack.swapaxes(0, 1) if own else stack
            for stack, own in zip(stacks, batched[2], strict=True)
        ]
        axes = [
            [0 if own else None for own in part] for part in (batched[0], own_carries, batched[2])
        ]
        step = jax.vmap(scan.step, tuple(axes), (axes[1], 0), axis_size=size)
        spare = [place for place, own in enumerate(batched[2]) if own and is_spare[place]]
        last, outputs = _over_spare_stacks(
            Scan(step, scan.options), spare, constants, carries, stacks
        )
        return (last, [stack.swapaxes(0, 1) for stack in outputs]), (
            own_carries,
            [True] * len(outputs),
        )

    return function


def _batched_carries(
    batched: Sequence[Sequence[bool]], sources: Sequence[Sequence[bool]]
) -> list[bool]:
    own = list(batched[1])
    for _ in own:  # each round reaches at least one more, or none is left
        inputs = [*batched[0], *own, *batched[2]]
        own = [
            was or any(map(all, zip(inputs, read, strict=True)))
            for was, read in zip(own, sources, strict=True)
        ]
    return own


def _over_spare_stacks(
    scan: Scan, spare: list[int], constants: list[Any], carries: list[Any], stacks: list[Any]
) -> tuple[list[Any], list[Any]]:
    homes: dict[int, int] = {}  # for an output, the stack that it is written over
    for index, output in enumerate(jax.eval_shape(scan.__call__, constants, carries, stacks)[1]):
        alike = (
            place
            for place in spare
            if (stacks[place].shape, stacks[place].dtype) == (output.shape, output.dtype)
        )
        if (
            place := next((place for place in alike if place not in homes.values()), None)
        ) is not None:
            homes[index] = place

    def step(state: Any, given: Any) -> tuple[Any, list[Any]]:
        (carry, held), (turn, rows) = state, given
        rows = [held[place][turn] if place in held else row for place, row in enumerate(rows)]
        # Unless every read of a stack comes before the write, XLA copies all of it at each step.
        (carry, results), held = lax.optimization_barrier((scan.step(constants, carry, rows), held))
        held = {
            place: lax.dynamic_update_index_in_dim(held[place], results[i], turn, 0)
            for i, place in homes.items()
        }
        return (carry, held), [
            None if index in homes else result for index, result in enumerate(results)
        ]

    held = {place: stacks[place] for place in homes.values()}
    given = (
        jnp.arange(scan.options["length"]),
        [None if place in held else x for place, x in enumerate(stacks)],
    )
    (last, held), outputs = lax.scan(step, (carries, held), given, **scan.options)
    return last, [
        held[homes[index]] if index in homes else output for index, output in enumerate(outputs)
    ]
