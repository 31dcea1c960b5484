"""What the trainer needs to know of a kind of model: how to build it, what it takes, its
defaults.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from jaxdp.models.model import Model
from jaxdp.tasks.task import Task


class Recipe(NamedTuple):
    """A model's default settings. docs/results/accuracy.md says what each was tuned on."""

    batch_size: int
    epochs: float
    optimizer: str
    learning_rate: float


ORDINARY = Recipe(128, 20, "adam", 3e-3)


class Tuning(NamedTuple):
    """How a pretrained model is to be tuned. The fields are the flags of the same names."""

    lora_rank: int | None = None
    lora_layers: str | None = None
    biases_only: bool = False
    freeze: bool = False
    template: str | None = None
    label_words: str | None = None
    resolution: int | None = None

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> "Tuning":
        return cls(**{name: flags[name] for name in cls._fields if flags.get(name) is not None})


class Request(NamedTuple):
    """The model that is wanted, and the data that it must fit."""

    name: str
    shape: tuple[int, ...]  # of one example
    num_classes: int
    task: Task
    dtype: Any  # that it computes in. None is float32.
    tuning: Tuning
    scan: bool
    remat: bool


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """A kind of model.

    Attributes:
        build: makes the model for a `Request`. Its task is set afterwards.
        private: its defaults with noise, for ε = 3.
        takes: "rows" of any shape, "images", "tokens", or "anything".
        ordinary: its defaults without noise.
        tuned: for a pretrained model, gives both defaults for a `Tuning`, and for whether it is
            a language model.
        max_norm: its default clip norm, if not the usual one.
        least_side: the shortest side of an image that it accepts.
        takes_tables: whether it can learn from a table's columns.
        reads_words: whether its tokens are words, and not bytes or a tokenizer's.
        has_blocks: whether it has a stack of like layers, to scan or recompute.
        has_hidden_layers: whether a finished run of it can serve as frozen features.
        is_heavy: whether few examples' gradients fit in memory at once.
        is_pretrained: whether it starts from weights that were learnt elsewhere.
        runs_user_code: whether it comes from the user's own file.
        whitens: whether its inputs are whitened by default, from statistics of all the rows.
        generates: whether it makes samples, and predicts nothing.
    """

    build: Callable[[Request], Model]
    private: Recipe
    takes: Literal["rows", "images", "tokens", "anything"] = "rows"
    ordinary: Recipe = ORDINARY
    tuned: Callable[[Tuning, bool], tuple[Recipe, Recipe]] | None = None
    max_norm: float | None = None
    least_side: int = 1
    takes_tables: bool = False
    reads_words: bool = False
    has_blocks: bool = False
    has_hidden_layers: bool = False
    is_heavy: bool = False
    is_pretrained: bool = False
    runs_user_code: bool = False
    whitens: bool = False
    generates: bool = False
