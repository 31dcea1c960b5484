"""The user's own model, from `--model=FILE.py:FUNCTION`: flax linen, flax nnx, or plain JAX."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdp.errors import InputError
from jaxdp.user_code import read_name, told_in_one_line

# First parameters, and `apply(params, batch)`.
Pair: TypeAlias = tuple[Any, Callable[[Any, jax.Array], jax.Array]]

_FIX = "Name a function that returns a linen module, an nnx module, or (params, apply)."
_FOR_INFERENCE = {"train": False, "training": False, "is_training": False, "deterministic": True}


@dataclasses.dataclass(frozen=True, eq=False)
class CustomModule:
    """Answers as a linen module does.

    The user's code sees each example alone, as a batch of one.
    """

    make: Callable[[jax.Array], Pair]
    forward: Callable[[Any, jax.Array], jax.Array]
    structure: Any
    names: tuple[str, ...]
    shape: tuple[int, ...]

    def init(self, key: jax.Array, inputs: jax.Array) -> dict[str, Any]:
        return {"params": dict(zip(self.names, jax.tree.leaves(self.make(key)[0]), strict=True))}

    def apply(self, variables: dict[str, Any], inputs: jax.Array) -> jax.Array:
        if inputs.ndim > len(self.shape):
            return jax.vmap(lambda one: self.apply(variables, one))(inputs)
        params = jax.tree.unflatten(
            self.structure, [variables["params"][name] for name in self.names]
        )
        return self.forward(params, inputs[None])[0]


def load_custom(
    source: str, shape: tuple[int, ...], num_classes: int, is_text: bool
) -> CustomModule:
    """The function is given those of `num_classes`, `input_shape`, `key` and `rngs` that it
    names.
    """
    function = read_name("model", source, _FIX)
    batch = jnp.zeros((1, *shape), jnp.int32 if is_text else jnp.float32)

    def make(key: jax.Array) -> Pair:
        from flax import nnx

        offered = {
            "num_classes": num_classes,
            "input_shape": shape,
            "key": key,
            "rngs": nnx.Rngs(key),
        }
        built = function(**_named_by(function, offered))
        if isinstance(built, nn.Module):
            return _from_linen(built, key, batch)
        if isinstance(built, nnx.Module):
            return _from_nnx(built)
        if not (isinstance(built, tuple) and len(built) == 2 and callable(built[1])):
            raise InputError(f"--model={source} returned a {type(built).__name__}. {_FIX}")
        return built[0](key) if callable(built[0]) else built[0], built[1]

    with told_in_one_line("model", source, _FIX):
        # Whatever is not trained is then the same in every run.
        params, forward = make(jax.random.key(0))
        found = jax.eval_shape(forward, params, batch).shape
        wanted = (*batch.shape[: 1 + is_text], num_classes)
    if found != wanted:
        raise InputError(
            f"--model={source} turns a batch of shape {batch.shape} into {found}. "
            f"Make it give {wanted}."
        )
    leaves, structure = jax.tree.flatten_with_path(params)
    if not leaves or not all(
        jnp.issubdtype(getattr(leaf, "dtype", int), jnp.floating) for _, leaf in leaves
    ):
        raise InputError(
            f"--model={source} has no parameters, or some that are not arrays of floats. "
            "Give only those."
        )
    with told_in_one_line("model", source, "Make it differentiable with jax.grad."):
        jax.eval_shape(jax.grad(lambda params: forward(params, batch).sum()), params)
    names = tuple(
        jax.tree_util.keystr(path, simple=True, separator="/") or "params" for path, _ in leaves
    )
    return CustomModule(make, forward, structure, names, shape)


def _named_by(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in offered.items()
        if name in inspect.signature(function).parameters
    }


def _refuse_batch_norm(path: Sequence[Any]) -> None:
    layer = "/".join(map(str, path))
    raise InputError(
        f"Layer '{layer}' is a batch norm, whose statistics mix examples and have no noise. "
        "Use group norm."
    )


def _from_linen(module: nn.Module, key: jax.Array, batch: jax.Array) -> Pair:
    def intercept(
        method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], context: Any
    ) -> Any:
        if isinstance(context.module, nn.BatchNorm):
            _refuse_batch_norm(context.module.path)
        is_dropout = isinstance(context.module, nn.Dropout) and context.method_name == "__call__"
        return args[0] if is_dropout else method(*args, **kwargs)

    def forward(params: Any, inputs: jax.Array) -> Any:
        with nn.intercept_methods(intercept):
            return module.apply({"params": params}, inputs, **modes)

    modes = _named_by(type(module).__call__, _FOR_INFERENCE)
    with nn.intercept_methods(intercept):
        return module.init(key, batch, **modes).get("params"), forward


def _from_nnx(module: Any) -> Pair:
    from flax import nnx

    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.BatchStat):
            _refuse_batch_norm(path[:-1])
    module.eval()
    parts: Any = nnx.split(module, nnx.Param, ...)
    graph, params, rest = parts
    modes = _named_by(module.__call__, _FOR_INFERENCE)
    return params, lambda params, inputs: nnx.merge(graph, params, rest, copy=True)(inputs, **modes)
