"""Where a family of models keeps each weight in its files, and in what shape."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxdp.errors import InputError

Config = Mapping[str, Any]
Path = tuple[str, ...]


class Family(NamedTuple):
    """Its tables go from our layers' names to theirs. A name that ends in * is a whole tensor's."""

    build: Callable[[Config, Any], Any]
    prefix: str  # which a file may leave out
    blocks: str
    in_block: Mapping[str, str]
    outside: Mapping[str, str]
    heads: Mapping[str, str]  # which have no prefix
    transposed: bool = True  # whether a dense layer is stored as (outputs, inputs)
    norm_offset: float = 0  # Gemma stores its norms' scales less 1
    class_name: str = ""  # of an encoder in transformers, before "For"
    # Where transformers 5 gives the blocks and their layers other names than its files do.
    loaded_as: Mapping[str, str] | None = None

    def layer_name(self, path: Path) -> str:
        if path[0] in self.heads:
            return self.heads[path[0]]
        if not path[0].startswith("Block_"):
            return f"{self.prefix}.{self.outside[path[0]]}"
        number = path[0].removeprefix("Block_")
        return ".".join([self.prefix, self.blocks, number, self.in_block[path[1]]])

    def tensor_name(self, path: Path) -> str:
        if (layer := self.layer_name(path)).endswith("*"):
            return layer.removesuffix("*")
        return f"{layer}.{'bias' if path[-1] == 'bias' else 'weight'}"

    def to_file(self, path: Path, tensor: Any) -> Any:
        if path == ("patches", "kernel"):  # a convolution's
            side = math.isqrt(len(tensor) // 3)
            return tensor.T.reshape(-1, 3, side, side)
        if self._has_batch_axis(path):
            return tensor.reshape(1, -1, tensor.shape[-1])
        if path[-1] == "scale" and self.norm_offset:
            return tensor - self.norm_offset
        return tensor.T if self.transposed and path[-1] == "kernel" else tensor

    def from_file(self, path: Path, tensor: Any) -> Any:
        if path == ("patches", "kernel"):
            return tensor.reshape(len(tensor), -1).T
        if self._has_batch_axis(path):
            return tensor.squeeze()
        if path[-1] == "scale" and self.norm_offset:
            return tensor + self.norm_offset
        return tensor.T if self.transposed and path[-1] == "kernel" else tensor

    def _has_batch_axis(self, path: Path) -> bool:
        return "patches" in self.outside and path in (("first",), ("positions",))


def require(config: Config, **supported: tuple[Any, ...]) -> None:
    """Each setting's first supported value is also its default."""
    for name, values in supported.items():
        if config.get(name, values[0]) not in values:
            raise InputError(
                f"This model's {name} is {config[name]!r}. Use one where it is {values[0]!r}."
            )
