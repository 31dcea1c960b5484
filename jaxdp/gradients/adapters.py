"""What the engine knows of model libraries: layers that cannot work one example at a time."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxdp.errors import InputError


def _batch_statistics_error(layer: str) -> InputError:
    return InputError(
        f"{layer} updates batch statistics, which mix examples and are not noised. Use group norm "
        "instead, or freeze the statistics by running the layer in inference mode."
    )


@contextlib.contextmanager
def refusing_batch_statistics() -> Iterator[None]:
    """Raises if a linen or equinox batch norm runs in training mode inside the block."""
    linen = sys.modules.get("flax.linen")  # a model can use it only if it is already imported

    def intercept(
        method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], context: Any
    ) -> Any:
        module = context.module
        if linen and isinstance(module, linen.BatchNorm) and context.method_name == "__call__":
            frozen = args[1] if len(args) > 1 else kwargs.get("use_running_average")
            if not (frozen or module.use_running_average):
                raise _batch_statistics_error(f"BatchNorm layer '{'/'.join(module.path)}'")
        return method(*args, **kwargs)

    try:
        with linen.intercept_methods(intercept) if linen else contextlib.nullcontext():
            yield
    except NameError as error:
        if "unbound axis name" not in str(error):
            raise
        axis = str(error).split("unbound axis name: ")[-1].split(".")[0]
        raise _batch_statistics_error(
            f"A layer such as BatchNorm, by averaging over axis '{axis}',"
        ) from error


@contextlib.contextmanager
def refusing_nnx_updates(tree: Any) -> Iterator[None]:
    """Raises if the block advances the batch statistics or the rngs of an nnx model in `tree`."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        yield
        return
    watched = [
        ("/".join(map(str, path[:-1])), variable, jax.tree.leaves(variable))
        for model in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Module))
        if isinstance(model, nnx.Module)
        for path, variable in nnx.iter_graph(model)
        if isinstance(variable, nnx.BatchStat | nnx.RngState)
    ]
    yield
    for layer, variable, before in watched:
        if any(old is not new for old, new in zip(before, jax.tree.leaves(variable), strict=True)):
            if isinstance(variable, nnx.BatchStat):
                raise _batch_statistics_error(f"BatchNorm layer '{layer}'")
            raise InputError(
                f"'{layer}' draws from the model's own rngs, so every example would "
                "get the same draw. "
                "Put a key in each example, and pass rngs=nnx.Rngs(key) to the layer."
            )


def split_nnx(
    model: Any, loss: Callable[..., Any], wrt: Any = None
) -> tuple[Callable[..., Any], Any, Any]:
    """Makes the loss of a flax nnx model a pure function, ready for `per_example_grad`.

    Args:
        model: an `nnx.Module`.
        loss: `loss(model, example, *shared)`.
        wrt: an nnx filter for the variables to train; by default every `nnx.Param`.

    Returns:
        `(pure_loss, params, frozen)`, to be called as
        `pure_loss(params, example, frozen, *shared)`. `pure_loss` raises if the model changes its
        own state, as batch norm in training does.

    Example:
        >>> from flax import nnx
        >>> model = nnx.Linear(2, 1, use_bias=False, rngs=nnx.Rngs(0))
        >>> loss, params, frozen = jaxdp.split_nnx(model, lambda model, x: model(x).sum())
        >>> jaxdp.per_example_grad(loss)(params, jnp.array([[3.0, 4.0]]), frozen).norms().tolist()
        [5.0]
    """
    from flax import nnx

    parts: Any = nnx.split(model, nnx.Param if wrt is None else wrt, ...)
    graph, params, frozen = parts

    def pure_loss(params: Any, example: Any, frozen: Any, *shared: Any) -> Any:
        merged = nnx.merge(graph, params, frozen, copy=True)
        with refusing_nnx_updates(merged):
            return loss(merged, example, *shared)

    return pure_loss, params, frozen
