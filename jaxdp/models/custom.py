"""The user's own model, from `--model=FILE.py:FUNCTION`: flax linen, flax nnx, or plain JAX."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdp.errors import InputError
from jaxdp.user_code import read_name, told_in_one_line

# It takes the parameters, a batch, and while it trains with dropout, a key.
Forward: TypeAlias = Callable[[Any, jax.Array, jax.Array | None], jax.Array]
Pair: TypeAlias = tuple[Any, Forward]

_FIX = "Name a function that returns a linen module, an nnx module, or (params, apply)."
_FOR_INFERENCE = {"train": False, "training": False, "is_training": False, "deterministic": True}


@dataclasses.dataclass(frozen=True, eq=False)
class CustomModule:
    """Answers as a linen module does.

    The user's code sees each example alone, as a batch of one.
    """

    make: Callable[[jax.Array], Pair]
    forward: Forward
    structure: Any
    names: tuple[str, ...]
    shape: tuple[int, ...]
    dropout: bool  # whether it draws anything from a key

    def init(self, key: jax.Array, inputs: jax.Array) -> dict[str, Any]:
        return {"params": dict(zip(self.names, jax.tree.leaves(self.make(key)[0]), strict=True))}

    def apply(self, variables: dict[str, Any], inputs: jax.Array, rngs: Any = None) -> jax.Array:
        if inputs.ndim > len(self.shape):
            return jax.vmap(lambda one: self.apply(variables, one, rngs))(inputs)
        params = jax.tree.unflatten(
            self.structure, [variables["params"][name] for name in self.names]
        )
        return self.forward(params, inputs[None], rngs["dropout"] if rngs else None)[0]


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
        params, apply = built
        return (
            params(key) if callable(params) else params,
            lambda params, inputs, key: apply(
                params, inputs, **_named_by(apply, {"dropout_key": key})
            ),
        )

    with told_in_one_line("model", source, _FIX):
        # Whatever is not trained is then the same in every run.
        params, forward = make(jax.random.key(0))
        found = jax.eval_shape(forward, params, batch, None).shape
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
        jax.eval_shape(jax.grad(lambda params: forward(params, batch, None).sum()), params)
        training = jax.make_jaxpr(forward)(params, batch, jax.random.key(0))
    names = tuple(
        jax.tree_util.keystr(path, simple=True, separator="/") or "params" for path, _ in leaves
    )
    return CustomModule(make, forward, structure, names, shape, "random_bits" in str(training))


def _named_by(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in offered.items()
        if name in inspect.signature(function).parameters
    }


def _modes(function: Callable[..., Any], is_training: bool) -> dict[str, Any]:
    return _named_by(function, {name: on != is_training for name, on in _FOR_INFERENCE.items()})


def _refuse_batch_norm(path: Sequence[Any]) -> None:
    layer = "/".join(map(str, path))
    raise InputError(
        f"Layer '{layer}' is a batch norm, whose statistics mix examples and have no noise. "
        "Use group norm."
    )


def _from_linen(module: nn.Module, key: jax.Array, batch: jax.Array) -> Pair:
    def intercept(
        is_training: bool,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: Any,
    ) -> Any:
        layer = context.module
        if isinstance(layer, nn.BatchNorm):
            _refuse_batch_norm(layer.path)
        if not (isinstance(layer, nn.Dropout) and context.method_name == "__call__"):
            return method(*args, **kwargs)
        if not is_training:
            return args[0]
        is_open = layer.deterministic is None and len(args) == 1
        return method(*args, **({"deterministic": False} if is_open else {}) | kwargs)

    def forward(params: Any, inputs: jax.Array, key: jax.Array | None) -> Any:
        rngs = None if key is None else {"params": key}  # which every stream falls back on
        modes = _modes(type(module).__call__, key is not None)
        with nn.intercept_methods(functools.partial(intercept, key is not None)):
            return module.apply({"params": params}, inputs, rngs=rngs, **modes)

    with nn.intercept_methods(functools.partial(intercept, False)):
        modes = _modes(type(module).__call__, False)
        return module.init(key, batch, **modes).get("params"), forward


def _from_nnx(module: Any) -> Pair:
    from flax import nnx

    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.BatchStat):
            _refuse_batch_norm(path[:-1])
    parts: Any = nnx.split(module, nnx.Param, ...)
    graph, params, rest = parts

    def forward(params: Any, inputs: jax.Array, key: jax.Array | None) -> Any:
        model = nnx.merge(graph, params, rest, copy=True)
        if key is None:
            model.eval()
            return model(inputs, **_modes(model.__call__, False))
        model.train()
        streams = (node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.RngKey))
        for number, stream in enumerate(streams):
            stream[...] = jax.random.fold_in(key, number)
        return model(inputs, **_modes(model.__call__, True))

    return params, forward
