"""Flags that mean the same in every command."""

import dataclasses
import functools
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from absl import flags

from jaxdp.accounting.guarantee import SAMPLINGS

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from jaxdp.data.dataset import Dataset

Fields = TypeVar("Fields", bound="DataclassInstance")


class Definer:
    """absl's `DEFINE_` functions, bound to one command's flags."""

    def __init__(self, values: flags.FlagValues) -> None:
        self.text = functools.partial(flags.DEFINE_string, flag_values=values)
        self.choice = functools.partial(flags.DEFINE_enum, flag_values=values)
        self.number = functools.partial(flags.DEFINE_float, flag_values=values)
        self.count = functools.partial(flags.DEFINE_integer, flag_values=values)
        self.switch = functools.partial(flags.DEFINE_bool, flag_values=values)


def define_shared_flags(define: Definer) -> None:
    define.number("delta", None, "δ, under 1/N. Default: 1e-5, or 1/(10N) from 100,000 examples up.")
    sampling = "How batches are drawn; each way has its own accounting. Default: poisson."
    define.choice("sampling", None, list(SAMPLINGS), sampling)
    define.switch("json", False, "Print only the result, as JSON.")


def define_training_flags(define: Definer, mechanism: str) -> None:
    define.text("data", "digits", "digits, tfds:NAME, an .npz file, or a folder of IDX files.")
    define.text("model", None, "linear, mlp, cnn, deep_cnn, resnet or gpt. Default: linear, or gpt for tokens.")
    define.choice("mechanism", mechanism, ["dpsgd", "none"], "How training is protected.")
    define.number("epsilon", None, "The ε that the whole run may spend. Default: 3.")
    define.number("noise_multiplier", None, "The noise in units of the clip norm, in place of --epsilon.")
    define.number("max_norm", None, "The clip norm. Default: 0.1.")
    define.count("batch_size", None, "The (expected) batch size. Default: the model's, up to a quarter of the data.")
    define.number("epochs", None, "The run's length, in passes over the data. Default: the model's.")
    define.choice("optimizer", None, ["sgd", "adam"], "sgd has momentum 0.9. Default: the model's.")
    define.number("learning_rate", None, "The peak learning rate. Default: the model's.")
    define.choice("schedule", "cooldown", ["cooldown", "constant"], "cooldown takes the rate to 0 over the last fifth.")
    define.count("validation_size", None, "Evaluate on this many held-out training rows, not on the test split.")
    define.count("seed", None, "Makes the run repeatable, and voids the guarantee against whoever knows it.")
    define.text("out", None, "A new folder for the results. Default: one under runs/.")
    define_shared_flags(define)


def from_flags(kind: type[Fields], values: flags.FlagValues) -> Fields:
    """A dataclass with the values of the flags that share its fields' names."""
    return kind(**{field.name: values[field.name].value for field in dataclasses.fields(kind) if field.name in values})


def open_run(values: flags.FlagValues) -> tuple[Path, "Dataset"]:
    """The unused folder that the run will fill, and its data."""
    from jaxdp.data.load import load
    from jaxdp.reports.run_folder import check_unused

    folder = Path(os.path.expanduser(values.out or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"))
    check_unused(folder)
    dataset = load(values.data)
    return folder, dataset if values.validation_size is None else dataset.with_validation(values.validation_size)
