"""Puts prompts to a finished language model, as its training records did."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxdp.data.new_rows import read_prompts
from jaxdp.data.options import DataOptions
from jaxdp.errors import InputError, require_count, spelt
from jaxdp.models import saved
from jaxdp.models.generation import Search
from jaxdp.models.model import Model
from jaxdp.models.pretrained.language_model import LanguageModel
from jaxdp.models.pretrained.load import load_language_model
from jaxdp.models.spec import ModelSpec
from jaxdp.models.tokenizer import BYTES, of_words
from jaxdp.serving.windowed import continue_in_window


@dataclasses.dataclass(frozen=True)
class Writer:
    source: str
    spec: ModelSpec
    options: DataOptions
    form: str | None  # of the run's records. Runs of formats 1 and 2 do not say.
    open_model: Callable[[], tuple[Model, Any]]  # with its weights, unless it is a pretrained one

    def continued(self, rows: Any, count: int) -> list[str]:
        """With the likeliest tokens."""
        return self._write(self._prompts(rows), count, Search(), 0)

    def answered(
        self, rows: Any, count: int, search: Search, seed: int, system: str | None
    ) -> list[str]:
        require_count(0, seed=seed)
        prompts = self._prompts(rows)
        if system is not None:
            if self.form != "messages":
                raise InputError(f"{self.source} learnt from no messages. Drop {spelt('system')}.")
            prompts = [[{"role": "system", "content": system}, *chat] for chat in prompts]
        if self.form == "pairs":
            prompts = [x.removesuffix("\n") + "\n" if isinstance(x, str) else x for x in prompts]
        return self._write(prompts, count, search, seed)

    def _prompts(self, rows: Any) -> list[Any]:
        if isinstance(rows, os.PathLike):
            rows = read_prompts(os.fspath(rows), self.options)
        prompts = [rows] if isinstance(rows, str) or not isinstance(rows, Iterable) else list(rows)
        if prompts and isinstance(prompts[0], Mapping):  # one conversation
            return [prompts]
        if not prompts or not all(isinstance(prompt, str | list) for prompt in prompts):
            raise InputError("The run was trained on text. Give a string, or a list of strings.")
        return list(map(_as_messages, prompts)) if self.form == "messages" else prompts

    @functools.cached_property
    def _tuned(self) -> LanguageModel:
        return load_language_model(Path(os.path.expanduser(self.source)) / "model")

    def _write(self, prompts: list[Any], count: int, search: Search, seed: int) -> list[str]:
        require_count(1, num_tokens=count)
        key = jax.random.key(seed % 2**32)
        if self.spec.is_pretrained:
            return self._tuned.generate(
                self._tuned.weights,
                prompts,
                count,
                temperature=search.temperature,
                top_p=search.top_p,
                beams=search.beams,
                key=key,
            )
        if search.beams > 1:
            raise InputError(f"{spelt('beams')} is for a pretrained model. Drop it.")
        if (length := self.options.max_length) is None:
            raise InputError(
                f"--run={self.source} was trained on tokens, and has no vocabulary. "
                "Train it on text."
            )
        tokenizer = BYTES
        if self.spec.reads_words:
            tokenizer = of_words(saved.read_result("run", self.source, "vocabulary.json")["words"])
        model, params = self.open_model()
        return continue_in_window(model, params, tokenizer, length, prompts, count, search, key)


def _as_messages(prompt: Any) -> Any:
    if not isinstance(prompt, str):
        return prompt
    return [{"role": "user", "content": prompt.removesuffix("\n")}]
