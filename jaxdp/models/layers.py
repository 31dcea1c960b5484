"""What the language models share.

Activations have a row per token, so that XLA transposes nothing.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.models.attention import attend, attend_to, capped
from jaxdp.tasks.losses import cross_entropy

LORA = "lora"  # the variable collection of the adapters
STACK = "Blocks"
_SLICE, _FEWEST_SLICES = 2**24, 4  # of one row's logits


class Decoding(NamedTuple):
    """Makes a model keep keys and values in the "cache" collection, and predict for one token of
    each row.
    """

    positions: jax.Array  # (rows, length): each token's place in its sequence
    wanted: jax.Array  # (rows,): the token whose successor is wanted
    capacity: int


class Linear(nn.Dense):
    """A dense layer that adds `x @ a @ b` if it is given an adapter (LoRA; Hu et al. 2022)."""

    def __call__(self, inputs: jax.Array) -> jax.Array:
        outputs = super().__call__(inputs)
        if not self.has_variable(LORA, "a"):
            return outputs
        a, b = (jnp.asarray(self.variables[LORA][name], outputs.dtype) for name in "ab")
        return outputs + inputs.astype(outputs.dtype) @ a @ b


class Dropout(nn.Module):
    """It is on whenever the model is given a "dropout" key."""

    rate: float

    def __call__(self, x: jax.Array) -> jax.Array:
        if not (self.rate and self.has_rng("dropout")):
            return x
        is_kept = jax.random.bernoulli(self.make_rng("dropout"), 1 - self.rate, x.shape)
        return jnp.where(is_kept, x / (1 - self.rate), 0)


class CausalAttention(nn.Module):
    """Takes (rows, heads, length, size), with fewer heads of keys and values if queries share
    them.
    """

    score_cap: float | None = None

    @nn.compact
    def __call__(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        decoding: Decoding | None,
        window: jax.Array | None = None,
    ) -> jax.Array:
        """With a `window`, a token sees only that many of the latest tokens."""
        if decoding is None and window is None and self.score_cap is None:
            return attend(queries, keys, values, causal=True)
        positions = jnp.arange(queries.shape[2])[None]
        if decoding is not None:
            keys = self._remember("keys", keys, decoding)
            values = self._remember("values", values, decoding)
            positions = decoding.positions
        distances = positions[:, None, :, None] - jnp.arange(keys.shape[2])[None, None, None]
        visible = distances >= 0 if window is None else (distances >= 0) & (distances < window)
        return attend_to(queries, keys, values, visible, self.score_cap)

    def _remember(self, name: str, new: jax.Array, decoding: Decoding) -> jax.Array:
        rows, heads, _, size = new.shape
        kept = self.variable(
            "cache", name, jnp.zeros, (rows, heads, decoding.capacity, size), new.dtype
        )
        kept.value = kept.value.at[jnp.arange(rows)[:, None], :, decoding.positions].set(
            new.swapaxes(1, 2)
        )
        return jnp.asarray(kept.value)


def through_blocks(
    make: Callable[..., nn.Module],
    layers: int,
    scan: bool,
    remat: bool,
    x: jax.Array,
    *shared: Any,
    each: np.ndarray | None = None,
) -> jax.Array:
    """Applies a stack of like layers, inside a compact flax module.

    Args:
        make: `make(name=NAME)` gives one layer.
        layers: how many there are.
        scan: stack their weights under one name, and compile one layer for all.
        remat: recompute each layer in the backward pass.
        x, shared: each layer is called as `layer(x, *shared)`.
        each: an entry for each layer, which it gets as a last argument.

    Returns:
        The last layer's output.

    Example:
        >>> class Deep(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, x):
        ...         return through_blocks(lambda name: nn.Dense(2, name=name), 3, True, False, x)
        >>> Deep().init(jax.random.key(0), jnp.zeros(2))["params"]["Blocks"]["kernel"].shape
        (3, 2, 2)
    """

    def run(block: nn.Module, x: jax.Array, own: Any) -> tuple[jax.Array, None]:
        return block(x, *shared) if own is None else block(x, *shared, own), None

    layer = nn.remat(run, prevent_cse=not scan) if remat else run
    if scan:
        axes: Any = dict.fromkeys(("params", LORA, "cache"), 0)
        fresh: Any = {"params": True, "dropout": True}
        return nn.scan(layer, axes, split_rngs=fresh, length=layers)(make(name=STACK), x, each)[0]
    for index in range(layers):
        x = layer(make(name=f"Block_{index}"), x, None if each is None else each[index])[0]
    return x


def stack_blocks(weights: dict[str, Any], layers: int) -> dict[str, Any]:
    rest = {name: part for name, part in weights.items() if not name.startswith("Block_")}
    return rest | {
        STACK: jax.tree.map(
            lambda *parts: np.stack(parts), *(weights[f"Block_{i}"] for i in range(layers))
        )
    }


def unstack_blocks(weights: dict[str, Any]) -> dict[str, Any]:
    stacks, structure = jax.tree.flatten(weights.get(STACK, {}))
    layers = zip(*map(np.asarray, stacks), strict=True)
    blocks = {
        f"Block_{index}": jax.tree.unflatten(structure, layer) for index, layer in enumerate(layers)
    }
    return {name: part for name, part in weights.items() if name != STACK} | blocks


def widen(values: jax.Array) -> jax.Array:
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))


def predict(
    hidden: jax.Array, table: jax.Array, tokens: jax.Array, decoding: Decoding | None, dtype: Any
) -> jax.Array:
    """Logits from the last hidden rows and a table with a row per word.

    They are never narrower than float32.
    """
    shape = tokens.shape
    if decoding is not None:
        hidden = hidden.reshape(*shape, -1)[jnp.arange(len(tokens)), decoding.wanted]
        shape = shape[:1]
    if dtype is None:
        return jnp.einsum("tw,vw->tv", hidden, table).reshape(*shape, len(table))
    return _wide_product(hidden.astype(dtype), table.astype(dtype)).reshape(*shape, len(table))


def token_losses(
    hidden: jax.Array, table: jax.Array, labels: jax.Array, dtype: Any, cap: float | None = None
) -> jax.Array:
    """The cross entropy of `predict`'s logits.

    Many logits are taken a slice at a time, and again on the way back.
    """
    length = labels.shape[-1]
    most = max(1, length * len(table) // _SLICE)
    slices = max(count for count in range(1, most + 1) if length % count == 0)
    if slices < _FEWEST_SLICES:
        return cross_entropy(capped(predict(hidden, table, labels, None, dtype), cap), labels)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_slice(part: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits = predict(jax.lax.collapse(part[0], 0, 2), table, part[1], None, dtype)
        return cross_entropy(capped(logits, cap), part[1])

    by_slice = labels.reshape(-1, slices, length // slices)
    parts = hidden.reshape(*by_slice.shape, -1).swapaxes(0, 1), by_slice.swapaxes(0, 1)
    return jax.lax.map(of_slice, parts).swapaxes(0, 1).reshape(labels.shape)


@jax.custom_jvp
def _wide_product(hidden: jax.Array, table: jax.Array) -> jax.Array:
    """Its result is at least float32, but its backward products stay as narrow as its operands."""
    return jnp.einsum(
        "tw,vw->tv",
        hidden,
        table,
        preferred_element_type=jnp.promote_types(table.dtype, jnp.float32),
    )


@_wide_product.defjvp
def _narrow_tangent(
    operands: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    _, tangent = jax.jvp(functools.partial(jnp.einsum, "tw,vw->tv"), operands, tangents)
    return _wide_product(*operands), widen(tangent)
