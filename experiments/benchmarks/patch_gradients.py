"""Gives the plain step our way of computing a kernel's gradient, so that it is tuned as hard."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

_CHUNK_ELEMENTS = 2**21  # of patches at a time, which is about what a CPU's cache holds


def with_patch_gradients(loss: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`loss`, with every `nn.Conv` differentiated by cutting out patches and multiplying."""

    def intercept(
        method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], context: Any
    ) -> Any:
        if isinstance(context.module, nn.Conv) and context.method_name == "__call__":
            object.__setattr__(context.module, "conv_general_dilated", _convolve)
        return method(*args, **kwargs)

    def patched(*args: Any) -> jax.Array:
        with nn.intercept_methods(intercept):
            return loss(*args)

    return patched


def _convolve(
    images: jax.Array, kernel: jax.Array, strides: Any, padding: Any, **options: Any
) -> jax.Array:
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(images.shape[1:3], kernel.shape[:2], strides, padding)

    def convolve(images: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(images, kernel, strides, padding, **options)

    def backward(
        saved: tuple[jax.Array, jax.Array], cotangent: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        images, kernel = saved
        return jax.vjp(convolve, images, kernel)[1](cotangent)[0], _kernel_gradient(
            images, cotangent, kernel, strides, padding
        )

    custom = jax.custom_vjp(convolve)
    custom.defvjp(lambda *inputs: (convolve(*inputs), inputs), backward)
    return custom(images, kernel)


def _kernel_gradient(
    images: jax.Array, cotangent: jax.Array, kernel: jax.Array, strides: Any, padding: Any
) -> jax.Array:
    """As jaxdp forms it: for each example, from shifted slices with the channels first."""
    positions = cotangent.shape[1] * cotangent.shape[2]

    def of_chunk(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        patches = jnp.pad(jnp.moveaxis(pair[0], -1, 1), [(0, 0), (0, 0), *padding])
        for axis in 1, 0:
            span = (cotangent.shape[1 + axis] - 1) * strides[axis] + 1
            taps = range(kernel.shape[axis])
            patches = jnp.concatenate(
                [
                    jax.lax.slice_in_dim(patches, tap, tap + span, strides[axis], 2 + axis)
                    for tap in taps
                ],
                1,
            )
        rows = len(patches)
        return jnp.einsum(
            "bmt,btn->bmn",
            patches.reshape(rows, -1, positions),
            pair[1].reshape(rows, positions, -1),
        )

    size, most = len(images), max(1, _CHUNK_ELEMENTS // (positions * kernel[..., 0].size))
    if 3 * most >= 2 * size:  # too few chunks to repay a loop
        return of_chunk((images, cotangent)).sum(axis=0).reshape(kernel.shape)
    rows = max(count for count in range(1, most + 1) if size % count == 0)
    chunks = jax.tree.map(
        lambda array: array.reshape(-1, rows, *array.shape[1:]), (images, cotangent)
    )
    return jax.lax.map(of_chunk, chunks).reshape(size, *kernel.shape).sum(axis=0)
