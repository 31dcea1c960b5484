"""A pretrained model, and which of its weights are trained."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from flax import traverse_util

from jaxdp.errors import InputError
from jaxdp.models.layers import LORA, STACK, unstack_blocks
from jaxdp.models.lora import init_adapters, merge_adapters
from jaxdp.models.model import Model
from jaxdp.models.pretrained.decoders import DECODERS
from jaxdp.models.pretrained.layout import Family

HEAD_LAYERS = ("hidden", "head")  # of a classifier, which are always trained


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Pretrained(Model):
    """Its `params` are all its weights, or else a tree of those that are trained, with any
    adapters.
    """

    weights: Any
    name: str
    lora_rank: int | None = None
    lora_layers: tuple[str, ...] | None = None
    biases_only: bool = False
    family: Family = DECODERS["gpt2"]
    source: Path = Path()
    reread: Callable[[], Any] | None = None  # gives `weights` in float32, if they are held rounded

    @property
    def frozen(self) -> tuple[Any, ...]:
        return (self.weights,) if self.lora_rank or self.biases_only else ()

    def init(self, key: jax.Array, inputs: Any = None) -> Any:
        """The parameters that fine-tuning starts from."""
        if not self.frozen:
            return self.weights
        trained = {
            path: leaf
            for path, leaf in traverse_util.flatten_dict(self.weights).items()
            if self._is_always_trained(path) or (self.biases_only and path[-1].endswith("bias"))
        }
        if self.lora_rank:
            blocks = {name: part for name, part in self.weights.items() if is_block(name)}
            adapters = init_adapters(key, blocks, self.lora_rank, self.lora_layers)
            trained |= traverse_util.flatten_dict(adapters)
        return traverse_util.unflatten_dict(trained)

    def variables(self, params: Any, *frozen: Any) -> dict[str, Any]:
        if frozen:
            weights, adapters = _overlaid(frozen[0], params)
            return {"params": weights, LORA: adapters}
        if len(jax.tree.leaves(params)) != len(jax.tree.leaves(self.weights)) or (
            params.keys() != self.weights.keys()
        ):
            raise InputError("These parameters are adapters. Pass *model.frozen after the example.")
        return {"params": params}

    def exact_weights(self) -> Any:
        """Those that fine-tuning starts from, as the files have them."""
        return self.reread() if self.reread else self.weights

    def merged(self, params: Any) -> Any:
        """All the model's weights, with any adapters added in."""
        return merge_adapters(*_overlaid(self.exact_weights(), params)) if self.frozen else params

    def export(self, folder: str | os.PathLike[str], params: Any) -> None:
        """Writes `model/` for transformers, with any adapters merged in, and with LoRA `adapter/`
        for peft.
        """
        whole, adapter = Path(folder, "model"), Path(folder, "adapter")
        if whole.exists() or adapter.exists():
            raise InputError(
                f"{folder} already holds a model, which is never overwritten. Name another folder."
            )
        if self.lora_rank:
            self._write_adapter(adapter, unstack_blocks(params))
        self._write_model(whole, unstack_blocks(self.merged(params)))

    def _is_always_trained(self, path: tuple[str, ...]) -> bool:
        return False

    def _write_adapter(self, folder: Path, params: Any) -> None:
        raise NotImplementedError

    def _write_model(self, folder: Path, weights: Any) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, lora_rank={self.lora_rank})"


def is_block(name: str) -> bool:
    return name == STACK or name.startswith("Block_")


def _overlaid(weights: Any, params: Any) -> tuple[Any, Any]:
    """The weights with the trained ones in their places, and the adapters."""
    flat, adapters = traverse_util.flatten_dict(weights), {}
    for path, leaf in traverse_util.flatten_dict(params).items():
        if path in flat:
            flat[path] = leaf
        else:
            adapters[path] = leaf
    return traverse_util.unflatten_dict(flat), traverse_util.unflatten_dict(adapters)
