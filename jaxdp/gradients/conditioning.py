"""Finds a batch's norms, and deals with the examples that floating point cannot square.

Rescaling every factor would cost more than the norms do. So the norms are taken first. On a CPU,
only a batch that holds an extreme or non-finite example is rescaled and measured again. An
accelerator's host would have to wait for that verdict at every step, so there an extreme example
counts as not finite.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdp.gradients import rounding
from jaxdp.gradients.leaves import KeptLeaf, Leaf, StackedLeaf
from jaxdp.gradients.norms import Norms, leaf_norms

# Underflow that reaches this comes from factors so large that the weighted sum would suffer too.
_MOST_UNDERFLOW = 1e-6
# The sum's own underflow is at most 1e-20 times the norm's. Up to this, that is a rounding of the
# least clip norm.
_MOST_KEPT_UNDERFLOW = 1e-2


class _Attempt(NamedTuple):
    arrays: list[jax.Array]
    norms: jax.Array  # as `_norms_of` gives them
    number: jax.Array


def measure(leaves: tuple[Leaf, ...], present: jax.Array) -> tuple[tuple[Leaf, ...], Norms]:
    """The same gradients, and their norms, (b, leaf), which are not finite for an example that must
    not count.

    On a CPU, every stored factor is then finite. An accelerator saves that copy, and uses
    `rounding.counted`.
    """
    return (
        _dropping_extremes(leaves)
        if rounding.on_accelerator()
        else _rescaling_extremes(leaves, present)
    )


def measure_alone(leaf: KeptLeaf) -> tuple[KeptLeaf, Norms]:
    """`measure` for a part of the gradient.

    A part may well be zero, so no row is rescaled for being small.
    """
    # A scale comes last.
    size = leaf.size if isinstance(leaf, StackedLeaf) else len(jax.tree.leaves(leaf)[-1])
    (measured,), norms = measure((leaf,), jnp.zeros(size, bool))
    assert isinstance(measured, KeptLeaf)
    return measured, Norms(*(part[:, 0] for part in norms))


@jax.jit
def _dropping_extremes(leaves: tuple[Leaf, ...]) -> tuple[tuple[Leaf, ...], Norms]:
    # The norms and the sum must read the same numbers. XLA would be free to work each out twice,
    # with other roundings.
    leaves = jax.tree.map(jax.lax.optimization_barrier, leaves)
    norms = jax.lax.optimization_barrier(_norms_of(leaves))
    _, bound, underflow = rounding.lengths(norms)
    sound = jnp.isfinite(bound) & (underflow <= _MOST_KEPT_UNDERFLOW)
    return leaves, Norms(*jnp.where(sound[None, :, None], norms, jnp.nan))


@jax.jit  # or each eager call would compile its loops again
def _rescaling_extremes(
    leaves: tuple[Leaf, ...], present: jax.Array
) -> tuple[tuple[Leaf, ...], Norms]:
    originals, structure = jax.tree.flatten(leaves)

    def unpack(arrays: list[jax.Array]) -> tuple[Leaf, ...]:
        return jax.tree.unflatten(
            structure,
            [array.reshape(like.shape) for array, like in zip(arrays, originals, strict=True)],
        )

    def needs_rescaling(state: _Attempt) -> jax.Array:
        return _is_extreme(state.norms, present) & (state.number == 1)

    def attempt(state: _Attempt) -> _Attempt:
        extreme = needs_rescaling(state)
        # Loops that run at most once stand in for conditionals, which would copy every factor.
        arrays, _, _ = jax.lax.while_loop(
            lambda carry: carry[2],
            lambda carry: (
                _pack([leaf.normalized(carry[1]) for leaf in unpack(carry[0])]),
                carry[1],
                jnp.bool_(False),
            ),
            (state.arrays, extreme, extreme.any()),
        )
        return _Attempt(arrays, _norms_of(unpack(arrays)), state.number + 1)

    blank = jnp.zeros(
        (3, len(present), len(leaves)), rounding.working_dtype(*(leaf.dtype for leaf in leaves))
    )
    first = _Attempt(_pack(leaves), blank, jnp.int32(0))
    final = jax.lax.while_loop(
        lambda state: (state.number == 0) | needs_rescaling(state).any(), attempt, first
    )
    return unpack(final.arrays), Norms(*final.norms)


def _norms_of(leaves: Sequence[Leaf]) -> jax.Array:
    """The fields of `Norms`, (3, b, leaf).

    In one array, the work on them compiles once and not for each leaf.
    """
    dtype = rounding.working_dtype(*(leaf.dtype for leaf in leaves))
    fields = zip(*map(leaf_norms, leaves), strict=True)
    return jnp.stack([jnp.stack(parts, axis=1, dtype=dtype) for parts in fields])


def _pack(leaves: Sequence[Leaf]) -> list[jax.Array]:
    """The arrays as the plain matrices that XLA already holds, which enter a loop without a
    copy.
    """
    return [
        jax.lax.collapse(array, 0, -1)
        if array.ndim > 2 and not isinstance(leaf, StackedLeaf)
        else array
        for leaf in leaves
        for array in jax.tree.leaves(leaf)
    ]


def _is_extreme(norms: jax.Array, present: jax.Array) -> jax.Array:
    value, bound, underflow = rounding.lengths(norms)
    accurate = (underflow <= 2**-16 * value) | ~present
    return ~(jnp.isfinite(bound) & accurate & (underflow <= _MOST_UNDERFLOW))
