"""Rules that bound what one example adds to a sum."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdp.errors import InputError, require_positive, require_share
from jaxdp.gradients.per_example import PerExampleGrads, group_bounds, leaf_paths, sum_by_leaf
from jaxdp.transforms.checks import check_settings

_NAMED: dict[str, dict[str, Any]] = {
    "flat": {},
    "automatic": {"automatic": True},
    "per_layer": {"groups": "layer"},
    "adaptive": {"quantile": 0.8},
}
# In flax nnx, a parameter's array is its `value`.
_GROUPINGS: dict[str, Callable[[str], Hashable]] = {
    "layer": lambda path: path.removesuffix("/value").rpartition("/")[0] or path,
    "tensor": str,
}
_LEAST_STABILITY = 1e-8


@dataclasses.dataclass(frozen=True)
class Clipping:
    """How gradients are held to the clip norm C.

    Every choice has the same ε at the same noise multiplier.

    Wherever one is taken, so is a name: "flat", "automatic", "per_layer", "adaptive", or several
    with commas.

    Attributes:
        automatic: scale every gradient to C · g / (‖g‖ + stability), even a small one (Bu et al.
            2023).
        groups: hold each of G groups of parameters to C / √G. "layer", "tensor", or a function
            from a parameter's path, such as "Dense_0/kernel", to its group.
        quantile: move C towards this quantile of the gradients' norms (Andrew et al. 2021). The
            count that steers it is noised, and the gradients' noise is raised to pay for that.
        stability: for `automatic`.
        speed: for `quantile`. The log of C moves by this times the quantile's error at each step.
        output_norm: rescale each update as if C were this, so that a moving C leaves the step's
            length alone.

    Example:
        >>> clipping = jaxdp.Clipping(automatic=True)
        >>> aggregate = jaxdp.dp_aggregate(1.0, 0.0, expected_batch_size=1, clipping=clipping)
        >>> total, _ = aggregate.update(jnp.array([[0.01]]), aggregate.init(jnp.zeros(1)))
        >>> round(float(total[0]), 2)
        0.5
    """

    automatic: bool = False
    groups: str | Callable[[str], Hashable] | None = dataclasses.field(default=None, repr=False)
    quantile: float | None = None
    stability: float = 0.01
    speed: float = 0.2
    output_norm: float | None = None

    def __post_init__(self) -> None:
        check_settings(require_positive, stability=self.stability, speed=self.speed)
        if self.stability < _LEAST_STABILITY:
            raise InputError(
                f"stability={self.stability} could overflow. Use at least {_LEAST_STABILITY}."
            )
        if self.output_norm is not None:
            check_settings(require_positive, output_norm=self.output_norm)
        if not (self.groups is None or callable(self.groups) or self.groups in tuple(_GROUPINGS)):
            raise InputError(
                f"groups={self.groups} is unknown. Use layer, tensor, or a function of a path."
            )
        if self.quantile is not None:
            require_share(quantile=self.quantile)
            if self.automatic:
                raise InputError(
                    "Automatic clipping has no threshold to adapt. "
                    "Use automatic or adaptive, not both."
                )


def as_clipping(given: Clipping | str) -> Clipping:
    if isinstance(given, Clipping):
        return given
    names = [name.strip().lower() for name in str(given).split(",")]
    if not set(names) <= set(_NAMED):
        raise InputError(
            f"The clipping rule {given} is unknown. Use one or more of: {', '.join(_NAMED)}."
        )
    return Clipping(**{field: value for name in names for field, value in _NAMED[name].items()})


class Clipped(NamedTuple):
    """Sums over a batch. Not yet private."""

    total: Any
    # For a quantile: ½ from each example within the norm, and −½ from each beyond it.
    votes: jax.Array | None


def clip(grads: PerExampleGrads, max_norm: Any, clipping: Clipping) -> Clipped:
    votes = None
    if clipping.quantile is not None:
        # A zero gradient abstains, or replacing an example by a blank could move the count by 1.
        votes = jnp.where(grads.norm_bounds() <= max_norm, 0.5, -0.5).sum(
            where=grads.norms() > 0, dtype=jnp.float32
        )
    return Clipped(clipped_sum(grads, max_norm, clipping), votes)


def clipped_sum(grads: PerExampleGrads, max_norm: Any, clipping: Clipping | None = None) -> Any:
    clipping = clipping or Clipping()
    group_of = _GROUPINGS[clipping.groups] if isinstance(clipping.groups, str) else clipping.groups
    labels = [group_of and group_of(path) for path in leaf_paths(grads)]
    bounds = group_bounds(grads, labels)
    limit = max_norm / math.sqrt(len(bounds))

    def weights(bound: jax.Array) -> jax.Array:
        # The limit comes after the sum, since a large weight could overflow a factor.
        if clipping.automatic:
            return 1 / (bound + clipping.stability)
        most = jnp.asarray(limit, bound.dtype)
        return jnp.where(bound <= most, 1, most / bound)

    by_group = {label: weights(bound) for label, bound in bounds.items()}
    total = sum_by_leaf(grads, [by_group[label] for label in labels])
    return (
        jax.tree.map(lambda leaf: leaf * jnp.asarray(limit, leaf.dtype), total)
        if clipping.automatic
        else total
    )


def steadied(total: Any, max_norm: Any) -> Any:
    """A clipped sum S over 1 + 2·eps·‖S‖/C. Apply it once, to a step's whole sum.

    A float32 sum near 2²⁰ C is a multiple of C/8, so rounding alone lets one example move it by
    more than C. This map shortens every move by the sum's rounding error. A margin on each example
    cannot do that: if it followed the number of rows, one more row would change every other
    example's weight.
    """
    leaves = jax.tree.leaves(total)
    squares = sum(
        jnp.square(leaf * (1 / jnp.asarray(max_norm, leaf.dtype))).sum() for leaf in leaves
    )
    growth = (
        2
        * max(float(jnp.finfo(leaf.dtype).eps) for leaf in leaves)
        * jnp.sqrt(jax.lax.stop_gradient(squares))
    )
    share = growth / (1 + growth)
    return jax.tree.map(lambda leaf: leaf - leaf * share.astype(leaf.dtype), total)
