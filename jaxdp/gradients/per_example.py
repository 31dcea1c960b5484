"""`PerExampleGrads`: a batch's gradients, with everything that can be asked of them."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdp.devices.mesh import refuse_explicit_axes
from jaxdp.errors import InputError
from jaxdp.gradients import rounding
from jaxdp.gradients.conditioning import measure
from jaxdp.gradients.factors import Bias, static
from jaxdp.gradients.gram import whole_gram
from jaxdp.gradients.leaves import DenseLeaf, KeptLeaf, Leaf, MappedLeaf, ReplayedLeaf, weigh
from jaxdp.gradients.norms import Norms
from jaxdp.gradients.provenance import Provenance, provenance
from jaxdp.gradients.sums import kept_sum, mapped_sum


def _unusable(*_: Any) -> Any:
    raise NotImplementedError


# To pass through `jit` the class must be a pytree, yet `tree.map(lambda g: 2 * g, grads)` would
# scale both factors. So its first leaf has a key dtype, which JAX carries through transformations
# and refuses in all arithmetic. JAX's error quotes the tag.
_SEAL = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=_unusable,
    split=_unusable,
    random_bits=_unusable,
    fold_in=_unusable,
    name="jaxdp_seal",
    tag="PerExampleGrads has no leaf-wise arithmetic: put the aggregate first in the chain, "
    "or use grads.scale",
)


def seal() -> jax.Array:
    return jax.random.wrap_key_data(jnp.zeros(1, jnp.uint32), impl=_SEAL)


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PerExampleGrads:
    """The gradients of a batch's examples, held as factors wherever that is cheaper.

    Build one with `per_example_grad` or `as_per_example`. An example that is masked out, or whose
    gradient is not finite, counts as a zero gradient in every method.

    Attributes:
        ids: the `ids` that were given with the batch, or None.

    Example:
        >>> grads = jaxdp.as_per_example(jnp.array([[3.0, 4.0], [1.0, 0.0]]))
        >>> grads.gram().tolist(), grads.weighted_sum(jnp.array([1.0, -3.0])).tolist()
        ([[25.0, 3.0], [3.0, 1.0]], [0.0, 4.0])
    """

    _seal: jax.Array
    _leaves: tuple[Leaf, ...]
    _norms: Norms  # each (B, leaf)
    _weights: jax.Array  # zero for the examples that do not count
    _present: jax.Array
    _nonfinite: jax.Array
    _sums: tuple[jax.Array | None, ...]  # each leaf's sum at these weights, if it is already known
    _second_pass: jax.tree_util.Partial | None  # gives the sums of the replayed leaves
    _provenance: Provenance
    ids: jax.Array | None
    _parameters: tuple[Parameter, ...] = static()
    _structure: Any = static()
    _biases: tuple[Bias, ...] = static()
    has_mask: bool = static()

    def norms(self) -> jax.Array:
        """Each example's gradient norm, (B,). To clip, use `norm_bounds`."""
        return rounding.lengths(self._weigh(self._norms.value))

    def leaf_norms(self) -> Any:
        """Each example's norm for each parameter: (B,) arrays in the structure of the
        parameters.
        """
        return self._structure.unflatten(jnp.unstack(self._weigh(self._norms.value), axis=1))

    def norm_bounds(self) -> jax.Array:
        """The norms plus their worst-case rounding error, (B,).

        Guarantee: example i adds a vector of norm at most `|w[i]| * norm_bounds()[i]` to
        `weighted_sum(w)`, in floating point, whatever it holds.
        """
        return group_bounds(self, [None] * len(self._leaves))[None]

    def gram(self) -> jax.Array:
        """Every pair of examples' inner product over all parameters, (B, B)."""
        return gram_keeping_sum(self)[0]

    def scale(self, weights: ArrayLike) -> "PerExampleGrads":
        """Multiplies each example's gradient by its weight: the hook for a clipping rule.

        `weights` is (B,) or a scalar. An example whose weight is not finite is dropped.
        """
        weights = jnp.asarray(weights, self._weights.dtype)
        if weights.shape not in ((), self._weights.shape):
            raise InputError(
                f"weights has shape {weights.shape}. Give one per example: {self._weights.shape}."
            )
        scaled = dataclasses.replace(
            self, _weights=weigh(weights, self._weights), _sums=(None,) * len(self._sums)
        )
        return dataclasses.replace(
            scaled, _weights=jnp.where(jnp.isfinite(scaled._weights), scaled._weights, 0)
        )

    def with_public_rows(self, count: ArrayLike) -> "PerExampleGrads":
        """Tells a plan that `count` of the rows that the mask keeps hold no training data, as a
        GAN's fakes do.
        """
        return dataclasses.replace(
            self, _provenance=self._provenance._replace(public_rows=jnp.int32(count))
        )

    def weighted_sum(self, weights: ArrayLike) -> Any:
        """Σᵢ weights[i] · gᵢ, shaped like the parameters, in float32 or wider."""
        return sum_by_leaf(self, [weights] * len(self._leaves))

    def mean(self) -> Any:
        """The mean over the rows that the mask keeps, in the parameters' dtypes. Not private."""
        share = 1 / jnp.maximum(self._present.sum(dtype=self._weights.dtype), 1)
        weights = self._weights * share
        means = _leaf_sums(
            self, {index: weights for index, known in enumerate(self._sums) if known is None}
        )
        means |= {
            index: known * share.astype(known.dtype)
            for index, known in enumerate(self._sums)
            if known is not None
        }
        return self._structure.unflatten(
            leaf.layout.to_parameter(means[index], shape).astype(dtype)
            for index, (leaf, (shape, dtype)) in enumerate(
                zip(self._leaves, self._parameters, strict=True)
            )
        )

    def materialize(self) -> Any:
        """What `jax.vmap(jax.grad(loss))` gives: leaves of shape (B, *param.shape)."""
        formed = []
        for leaf, (shape, dtype) in zip(weighted_leaves(self), self._parameters, strict=True):
            to_parameter = functools.partial(leaf.layout.to_parameter, shape=shape)
            formed.append(jax.vmap(to_parameter)(leaf.form()).astype(dtype))
        return self._structure.unflatten(formed)

    def nonfinite(self) -> jax.Array:
        """Which rows were dropped because their gradient was not finite, (B,). Not private."""
        return self._nonfinite

    def __contains__(self, _: object) -> bool:
        # flax's TrainState.apply_gradients asks whether the gradients hold a special collection.
        return False

    def __repr__(self) -> str:
        return f"PerExampleGrads(rows={jnp.shape(self._weights)}, leaves={len(self._leaves)})"

    def _weigh(self, norms: jax.Array) -> jax.Array:
        return weigh(norms, jnp.abs(self._weights)[:, None])


def leaf_paths(grads: PerExampleGrads) -> list[str]:
    numbered = grads._structure.unflatten(range(len(grads._leaves)))
    return [
        jax.tree_util.keystr(path, simple=True, separator="/")
        for path, _ in jax.tree.leaves_with_path(numbered)
    ]


def group_bounds(grads: PerExampleGrads, labels: Sequence[Hashable]) -> dict[Hashable, jax.Array]:
    """`norm_bounds` for each group of the leaves that share a label."""
    groups: dict[Hashable, list[int]] = {}
    for index, label in enumerate(labels):
        groups.setdefault(label, []).append(index)
    bounds = grads._weigh(grads._norms.bound)

    def of_group(members: list[int]) -> jax.Array:
        own = bounds if len(members) == len(labels) else bounds[:, np.array(members)]
        # For the few roundings from here to the output: the length, the weights and their product.
        return rounding.lengths(own) * (
            1 + rounding.reduction_error(len(members), jnp.float32) + 2**-20
        )

    return {label: of_group(members) for label, members in groups.items()}


def sum_by_leaf(grads: PerExampleGrads, weights: Sequence[ArrayLike]) -> Any:
    """`weighted_sum`, with other weights for each leaf."""
    scaled = {
        place: grads.scale(own)._weights for place, own in {id(own): own for own in weights}.items()
    }
    sums = _leaf_sums(grads, {index: scaled[id(own)] for index, own in enumerate(weights)})
    return grads._structure.unflatten(
        leaf.layout.to_parameter(sums[index], parameter.shape)
        for index, (leaf, parameter) in enumerate(
            zip(grads._leaves, grads._parameters, strict=True)
        )
    )


def _leaf_sums(grads: PerExampleGrads, weights: Mapping[int, jax.Array]) -> dict[int, jax.Array]:
    """Of the leaves with these numbers, each at its own weights."""
    sums, replayed = {}, {}
    for index, own in weights.items():
        leaf = grads._leaves[index]
        if isinstance(leaf, ReplayedLeaf):
            replayed[index] = leaf.weighted(own)
        elif isinstance(leaf, MappedLeaf):
            sums[index] = mapped_sum(
                leaf, own.astype(leaf.dtype), grads._norms.bound[:, index].astype(leaf.dtype)
            )
        else:
            sums[index] = kept_sum(leaf, own)
    return sums | grads._second_pass(replayed) if grads._second_pass and replayed else sums


def gram_keeping_sum(grads: PerExampleGrads) -> tuple[jax.Array, PerExampleGrads]:
    """The Gram matrix, and the same gradients with a `mean` that reuses the products it took."""
    grams, sums = whole_gram(weighted_leaves(grads), grads._biases)
    gram = functools.reduce(jnp.add, [gram.astype(grads._weights.dtype) for gram in grams])
    return gram, dataclasses.replace(grads, _sums=tuple(map(sums.get, range(len(grads._leaves)))))


def weighted_leaves(grads: PerExampleGrads) -> list[KeptLeaf | MappedLeaf]:
    if grads._second_pass:
        raise InputError(
            "Gradients from two passes have only norms and sums. "
            "For GNQ and the rest, drop two_passes."
        )
    return [
        leaf.weighted(grads._weights)
        for leaf in grads._leaves
        if not isinstance(leaf, ReplayedLeaf)
    ]


def counted_rows(grads: PerExampleGrads) -> jax.Array:
    """The rows that the mask keeps and whose gradient is finite, (B,)."""
    return grads._present & ~grads._nonfinite


def count_unmasked(grads: PerExampleGrads) -> jax.Array:
    return grads._present.sum()


def provenance_of(grads: PerExampleGrads) -> Provenance:
    return grads._provenance


def count_parameters(grads: PerExampleGrads) -> int:
    return sum(math.prod(parameter.shape) for parameter in grads._parameters)


def assemble(
    leaves: Sequence[Leaf],
    like: Any,
    size: int,
    mask: ArrayLike | None,
    ids: ArrayLike | None,
    source: Provenance,
    second_pass: jax.tree_util.Partial | None = None,
    biases: tuple[Bias, ...] = (),
) -> PerExampleGrads:
    """Wraps `leaves`, which belong to the leaves of `like`, and finds the examples that count."""
    for name, rows in (("mask", mask), ("ids", ids)):
        if rows is not None and (shape := jnp.asarray(rows).shape) != (size,):
            raise InputError(f"{name} has shape {shape}. Give one entry per example: ({size},).")
    present = jnp.ones(size, bool) if mask is None else jnp.asarray(mask).astype(bool)
    leaves, norms = measure(tuple(leaves), present)
    total = rounding.lengths(norms.bound)
    finite = jnp.isfinite(total)
    parameters, structure = jax.tree.flatten(like)
    return PerExampleGrads(
        _seal=seal(),
        _leaves=tuple(leaves),
        _norms=norms,
        _weights=(present & finite).astype(total.dtype),
        _present=present,
        _nonfinite=present & ~finite,
        _sums=(None,) * len(leaves),
        _second_pass=second_pass,
        _provenance=source,
        ids=None if ids is None else jnp.asarray(ids),
        _parameters=tuple(Parameter(tuple(leaf.shape), leaf.dtype) for leaf in parameters),
        _structure=structure,
        _biases=biases,
        has_mask=mask is not None,
    )


def count_rows(tree: Any, name: str) -> int:
    """The length of the leading axis, which every leaf of `tree` must share."""
    lengths = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(tree)}
    if len(lengths) != 1 or lengths == {()}:
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
        raise InputError(
            f"The leaves of {name} have shapes {shapes}. Give each one row per example."
        )
    (size,) = lengths.pop()
    if size == 0:
        raise InputError(
            f"There are no rows in {name}. Pad an empty batch with a row, and mask it out."
        )
    return size


def as_per_example(
    grads: Any, mask: ArrayLike | None = None, ids: ArrayLike | None = None
) -> PerExampleGrads:
    """Wraps gradients that you computed yourself, as with `jax.vmap(jax.grad(loss))`.

    Args:
        grads: a pytree whose leaves have shape (B, *param.shape). `PerExampleGrads` pass through.
        mask: which rows count, (B,). By default all do.
        ids: a name for each row, (B,), for `track_gnq`.

    Returns:
        The same gradients, as `PerExampleGrads`.

    Example:
        >>> jaxdp.as_per_example(jnp.array([[3.0, 4.0], [1.0, 0.0]])).norms().tolist()
        [5.0, 1.0]
    """
    if isinstance(grads, PerExampleGrads):
        if mask is not None or ids is not None:
            raise InputError(
                "These gradients are already per example. Give mask and ids to per_example_grad."
            )
        return grads
    if any(
        isinstance(x, PerExampleGrads)
        for x in jax.tree.leaves(grads, lambda x: isinstance(x, PerExampleGrads))
    ):
        raise InputError(
            "PerExampleGrads sit inside another pytree. Differentiate all parameters in one call."
        )
    refuse_explicit_axes(grads)
    grads = jax.tree.map(jnp.asarray, grads)
    size = count_rows(grads, "the per-example gradients")
    arrays = jax.tree.leaves(grads)
    if not all(jnp.issubdtype(array.dtype, jnp.floating) for array in arrays):
        raise InputError(
            "Per-example gradients must be real floating-point arrays. Leave other leaves as None."
        )
    like = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[1:], array.dtype), grads)
    return assemble(
        [DenseLeaf.of(array) for array in arrays],
        like,
        size,
        mask,
        ids,
        provenance(arrays, is_marked=mask is not None),
    )


def from_updates(updates: Any, params: Any) -> PerExampleGrads:
    """`as_per_example` for a transform.

    It catches a summed gradient, whose first axis would pass for examples.
    """
    if isinstance(updates, PerExampleGrads):
        return updates
    if any(getattr(leaf, "dtype", None) == seal().dtype for leaf in jax.tree.leaves(updates)[:1]):
        raise InputError(
            "This transform needs one batch's PerExampleGrads, not their sum or a pytree "
            "that holds them."
        )
    shapes = {
        path: jnp.shape(leaf)
        for path, leaf in jax.tree.leaves_with_path(params)
        if hasattr(leaf, "shape")
    }
    for path, leaf in jax.tree.leaves_with_path(updates):
        if path in shapes and (jnp.ndim(leaf) == 0 or jnp.shape(leaf)[1:] != shapes[path]):
            raise InputError(
                f"A gradient of shape {jnp.shape(leaf)} is not per example for a parameter of "
                f"shape {shapes[path]}. "
                "Use jaxdp.per_example_grad, and put the aggregate first in the chain, after "
                "track_gnq at most."
            )
    return as_per_example(updates)
