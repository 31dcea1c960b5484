"""Gives the plain step our way of computing a kernel's gradient, so that it is tuned as hard."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from jaxdp.gradients import formats
from jaxdp.gradients.chunking import map_chunks
from jaxdp.gradients.factors import Patches, Window


def with_patch_gradients(loss: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`loss`, with every `nn.Conv` differentiated by cutting out patches and multiplying."""

    def intercept(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], context: Any) -> Any:
        if isinstance(context.module, nn.Conv) and context.method_name == "__call__":
            object.__setattr__(context.module, "conv_general_dilated", _convolve)
        return method(*args, **kwargs)

    def patched(*args: Any) -> jax.Array:
        with nn.intercept_methods(intercept):
            return loss(*args)

    return patched


def _convolve(images: jax.Array, kernel: jax.Array, strides: Any, padding: Any, **options: Any) -> jax.Array:
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(images.shape[1:3], kernel.shape[:2], strides, padding)

    def convolve(images: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(images, kernel, strides, padding, **options)

    def backward(saved: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
        images, kernel = saved
        window = Window(kernel.shape[:2], cotangent.shape[1:3], (1, 1), tuple(strides), (1, 1), tuple(padding))
        right = cotangent.reshape(len(images), 1, -1, kernel.shape[-1])
        factors = Patches(images[:, None], window), right
        format = formats.of_product([right.dtype], None)
        formed = map_chunks(lambda pair: pair[0].form(pair[1], format), factors, right.shape[2] * kernel[..., 0].size)
        return jax.vjp(convolve, images, kernel)[1](cotangent)[0], formed.sum(axis=0).reshape(kernel.shape)

    custom = jax.custom_vjp(convolve)
    custom.defvjp(lambda *inputs: (convolve(*inputs), inputs), backward)
    return custom(images, kernel)
