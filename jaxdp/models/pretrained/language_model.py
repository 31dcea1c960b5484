"""A pretrained model, ready to be fine-tuned in full or through adapters."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdp.errors import InputError
from jaxdp.models.generation import continue_tokens
from jaxdp.models.layers import LORA, unstack_blocks
from jaxdp.models.lora import init_adapters, merge_adapters
from jaxdp.models.model import Model
from jaxdp.models.pretrained.export import write_adapter, write_model
from jaxdp.models.pretrained.families import FAMILIES, Family
from jaxdp.models.tokenizer import Tokenizer
from jaxdp.tasks.next_token import NEXT_TOKEN
from jaxdp.tasks.task import Task


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LanguageModel(Model):
    """A language model with its tokenizer, as `load_language_model` returns it.

    `params` are all its weights, or with LoRA the adapters. Pass `*model.frozen` to `loss` and
    `logits`.

    Attributes:
        tokenizer: turns text into its tokens, and back.
        weights: those that fine-tuning starts from.
        name: what it is called in messages and in an exported adapter.
        lora_rank: the rank of its adapters, or None to train all its weights.
        family, source: its layout in transformers and the folder that it came from, for `export`.

    Example:
        >>> module, tokens = jaxdp.models.GPT(4, 8, width=8, layers=1), jnp.zeros((1, 2), int)
        >>> weights = module.init(jax.random.key(0), tokens)["params"]
        >>> model = LanguageModel(module, tokenizer=None, weights=weights, name="tiny")
        >>> model.complete(weights, [[0, 1]], count=3).shape
        (1, 3)
    """

    tokenizer: Tokenizer
    weights: Any
    name: str
    lora_rank: int | None = None
    family: Family = FAMILIES["gpt2"]
    source: Path = Path()
    task: Task = NEXT_TOKEN

    @property
    def frozen(self) -> tuple[Any, ...]:
        return (self.weights,) if self.lora_rank else ()

    def init(self, key: jax.Array, inputs: Any = None) -> Any:
        """The parameters that fine-tuning starts from."""
        return init_adapters(key, self.weights, self.lora_rank) if self.lora_rank else self.weights

    def variables(self, params: Any, *frozen: Any) -> dict[str, Any]:
        if not frozen and "tokens" not in params:
            raise InputError("These parameters are adapters. Pass *model.frozen after the example.")
        return {"params": frozen[0], LORA: params} if frozen else {"params": params}

    def complete(
        self,
        params: Any,
        prompts: Sequence[Sequence[int]],
        count: int,
        *,
        temperature: float = 0,
        key: jax.Array | None = None,
    ) -> np.ndarray:
        """The next `count` tokens of each prompt's tokens.

        They are the likeliest, unless `temperature` is above 0.
        """
        return continue_tokens(
            self.module, self.variables(params, *self.frozen), prompts, count, temperature, key
        )

    def generate(
        self,
        params: Any,
        prompts: Sequence[str],
        count: int,
        *,
        temperature: float = 0,
        key: jax.Array | None = None,
    ) -> list[str]:
        """The text that follows each prompt, up to `count` tokens or the end of a record."""
        if isinstance(prompts, str):
            raise InputError("prompts is one string. Give a list of them.")
        tokenizer = self.tokenizer
        tokens = [[tokenizer.start, *tokenizer.encode(prompt)] for prompt in prompts]
        rows = self.complete(params, tokens, count, temperature=temperature, key=key).tolist()
        return [
            tokenizer.decode(list(itertools.takewhile(tokenizer.end.__ne__, row))) for row in rows
        ]

    def merged(self, params: Any) -> Any:
        """All the model's weights, with any adapters added in."""
        return merge_adapters(self.weights, params) if self.lora_rank else params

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
            write_adapter(adapter, self.name, self.family, unstack_blocks(params), self.lora_rank)
        write_model(whole, self.source, self.family, unstack_blocks(self.merged(params)))

    def __repr__(self) -> str:
        return f"LanguageModel({self.name!r}, lora_rank={self.lora_rank})"
