"""The workloads in PyTorch, layer for layer and weight for weight, for Opacus."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from flax import traverse_util
from torch import nn
from torch.nn import functional
from workloads import Workload

_CNN_GEOMETRY = {"Conv_0": (2, 2), "Conv_1": (2, 0)}  # stride and padding


def contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """`.contiguous()` leaves a single channel's stride as it is, and Opacus then misreads the
    patches.
    """
    return tensor.clone(memory_format=torch.contiguous_format)


class Twin(nn.Module):
    """A workload's model. `layers` is keyed by flax's own layer paths."""

    def __init__(self, work: Workload, tied: bool = True) -> None:
        super().__init__()
        self.work, self.layers = work, nn.ModuleDict()
        # For each flax leaf: its twin, and the order of axes that turns the twin back into it.
        self.leaves: dict[tuple[str, ...], tuple[nn.Parameter, tuple[int, ...]]] = {}
        flat = traverse_util.flatten_dict(work.params)
        for path, value in flat.items():
            if path[-1] != "bias":
                self._add(path, np.array(value), flat.get((*path[:-1], "bias")))
        if work.name == "gpt":
            table = self.layers["tokens"].weight
            self.head = nn.Linear(*table.shape[::-1], bias=False)
            self.head.weight = table if tied else nn.Parameter(table.detach().clone())

    def as_flax(self, read: Callable[[nn.Parameter], torch.Tensor]) -> Any:
        flat = {
            path: read(leaf).permute(axes).detach().cpu().numpy()
            for path, (leaf, axes) in self.leaves.items()
        }
        return traverse_util.unflatten_dict(flat)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.work.name == "gpt":
            return self._gpt(x)
        convolutions, (*hidden, output) = self._named("Conv"), self._named("Dense")
        for index, convolution in enumerate(convolutions):
            x = torch.tanh(convolution(x))
            if self.work.name == "cnn" or index % 2:
                x = functional.max_pool2d(x, 2, 1 if self.work.name == "cnn" else 2)
        x = x.permute(0, 2, 3, 1).flatten(1) if convolutions else x
        for dense in hidden:
            x = torch.tanh(dense(x)) if convolutions else torch.relu(dense(x))
        return output(x)

    def _gpt(self, tokens: torch.Tensor) -> torch.Tensor:
        (size, length), layers, model = tokens.shape, self.layers, self.work.model
        x = layers["tokens"](tokens) + layers["positions"](
            torch.arange(length, device=tokens.device).repeat(size, 1)
        )
        for block in (f"Block_{index}/" for index in range(model.layers)):
            packed = layers[block + "qkv"](layers[block + "LayerNorm_0"](x)).view(
                size, length, 3 * model.heads, -1
            )
            queries, keys, values = packed.transpose(1, 2).chunk(3, 1)
            attended = functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=True
            )
            x = x + layers[block + "out"](attended.transpose(1, 2).flatten(2))
            hidden = functional.gelu(
                layers[block + "up"](layers[block + "LayerNorm_1"](x)), approximate="tanh"
            )
            x = x + layers[block + "down"](hidden)
        return self.head(layers["LayerNorm_0"](x))

    def _named(self, kind: str) -> list[nn.Module]:
        return [layer for name, layer in sorted(self.layers.items()) if name.startswith(kind)]

    def _add(self, path: tuple[str, ...], weight: np.ndarray, bias: Any) -> None:
        name, axes = "/".join(path[:-1]) or path[0], tuple(range(weight.ndim))
        if path[-1] == "scale":
            layer = nn.LayerNorm(weight.shape, eps=1e-6)
        elif path[-1] != "kernel":
            layer = nn.Embedding(*weight.shape)
        elif weight.ndim == 2:
            layer, axes = nn.Linear(*weight.shape), (1, 0)
        else:
            stride, padding = _CNN_GEOMETRY[name] if self.work.name == "cnn" else (1, 1)
            layer = nn.Conv2d(*weight.shape[2:], weight.shape[:2], stride, padding)
            axes = (2, 3, 1, 0)
        layer.weight.data = contiguous(torch.tensor(weight.transpose(np.argsort(axes))))
        self.layers[name], self.leaves[path] = layer, (layer.weight, axes)
        if bias is not None:
            layer.bias.data = torch.tensor(np.array(bias))
            self.leaves[(*path[:-1], "bias")] = layer.bias, (0,)
