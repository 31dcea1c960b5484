"""Flags that mean the same in every command."""

import dataclasses
import functools
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from absl import flags

from jaxdp.accounting.guarantee import SAMPLINGS
from jaxdp.cli.devices import define_device_flags
from jaxdp.training.settings import MECHANISMS

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Fields = TypeVar("Fields", bound="DataclassInstance")


class _Factors(flags.ArgumentParser):
    def parse(self, argument: str) -> tuple[float, ...]:
        try:
            return tuple(map(float, argument.split(",")))
        except ValueError:
            raise ValueError("Give numbers with commas between them, such as 1,0.8,0.6") from None


class Definer:
    """absl's `DEFINE_` functions, bound to one command's flags."""

    def __init__(self, values: flags.FlagValues) -> None:
        self.text = functools.partial(flags.DEFINE_string, flag_values=values)
        self.choice = functools.partial(flags.DEFINE_enum, flag_values=values)
        self.number = functools.partial(flags.DEFINE_float, flag_values=values)
        self.count = functools.partial(flags.DEFINE_integer, flag_values=values)
        self.factors = functools.partial(flags.DEFINE, _Factors(), flag_values=values)
        self.texts = functools.partial(flags.DEFINE_multi_string, flag_values=values)
        self.switch = functools.partial(flags.DEFINE_bool, flag_values=values)


def define_shared_flags(define: Definer) -> None:
    define.number("delta", None, "δ, under 1/N. Default: 1e-5, or 1/(10N) from 100,000 examples up.")
    sampling = "How batches are drawn; each way has its own accounting, and federate refuses fixed."
    define.choice("sampling", None, list(SAMPLINGS), f"{sampling} Default: poisson, or shuffle with --buffers.")
    define.switch("json", False, "Print only the result, as JSON.")


def define_training_flags(define: Definer, mechanism: str, other_default: str = "", planned: bool = True) -> None:
    """A command that is not `planned` trains many models without a ledger, so each step must be like the last."""
    images = "cnn, norm_cnn, deep_cnn, resnet, resnet18, wide_resnet, wide_resnet40, scatternet"
    models = f"linear, mlp, {images}, lstm, tied_lstm, gpt, FILE.py:FUNCTION for your own, or hf:NAME"
    define.text("model", None, f"{models} for a pretrained one; in train, also gan. Default: linear, or gpt for text.")
    mechanisms = [name for name in MECHANISMS if planned or name != "dpftrl"]
    define.choice("mechanism", mechanism, mechanisms, "How training is protected. blogs guarantees nothing.")
    define.number("epsilon", None, f"The ε that the run may spend, or that blogs may claim. Default: 3.{other_default}")
    define.number("noise_multiplier", None, "The noise in units of the clip norm, in place of --epsilon.")
    define.number("max_norm", None, f"The clip norm. Default: 0.1, or 1 for gan and tables.{other_default}")
    define.text("clip_rule", None, "flat, automatic, per_layer or adaptive; or several, with commas. Default: flat.")
    define.number("clip_quantile", None, "The share of the gradients that an adaptive norm leaves whole. Default: 0.8.")
    if planned:
        _define_plan_flags(define)
        _define_recipe_flags(define)
    define.count(
        "block_size", None, "For a shuffle, one block size for all tensors. Default: each one's, from --epsilon."
    )
    define.switch("padded_blocks", False, "Shuffle as the DP-BloGS author's code does, which drops values.")
    define.count("batch_size", None, "The (expected) batch size. Default: the model's, up to a quarter of the data.")
    define.number("epochs", None, "The run's length, in passes over the data. Default: the model's.")
    optimizers = "sgd has momentum 0.9, and corrected_adam allows for the noise. Default: the model's."
    define.choice("optimizer", None, ["sgd", "adam", "corrected_adam"], optimizers)
    define.number("learning_rate", None, "The peak learning rate. Default: the model's.")
    define.choice("schedule", "cooldown", ["cooldown", "constant"], "cooldown takes the rate to 0 over the last fifth.")
    define.count("lora_rank", None, "Train only adapters of this rank on a pretrained model.")
    define.choice(
        "dtype", "float32", ["float32", "bfloat16"], "The type that the model computes in. Weights stay float32."
    )
    define.switch("scan_layers", False, "For gpt and hf:NAME, stack the layers, so that one is compiled for all.")
    define.switch("remat", False, "For gpt and hf:NAME, recompute each layer in the backward pass, to save memory.")
    define_run_flags(define)


def _define_plan_flags(define: Definer) -> None:
    for name, of in ("noise", "the noise"), ("batch", "--batch_size"), ("norm", "--max_norm"):
        define.factors(
            f"{name}_schedule", None, f"Factors on {of}, each for an equal share of the steps, as 1,0.8,0.6."
        )
    define_secure(define)
    define_private_evaluation(define)
    define.number("noise_decay", None, "Multiply the noise by this when the validation loss stalls, and stop sooner.")
    define.count("bands", None, "For dpftrl, correlate the noise over this many steps. Default: the best, up to 64.")
    define.count("buffers", None, "For dpftrl, correlate it over the whole run, with this many copies of the model.")


def define_private_evaluation(define: Definer) -> None:
    effect = "Noise the held-out metrics, so that ε covers those rows. --noprivate_evaluation declares them public."
    define.switch("private_evaluation", None, f"{effect} Default: on, except for digits and tfds:NAME.")


def _define_recipe_flags(define: Definer) -> None:
    define.text("features", None, "The folder of a run on public data. --model is then a head on its frozen layers.")
    define.switch("whiten", None, "Decorrelate the inputs by noisy statistics. Default: for scatternet and --features.")
    define.number(
        "statistics_share",
        None,
        "The share of the budget for whitening and a label's scale. Default: 0.1.",
    )
    define.text("augment", None, "shift, flip, or shift,flip: random changes to each image.")
    define.count(
        "views", None, "For --augment, the views of an example that are averaged and then clipped. Default: 4."
    )
    define.number("ema_decay", None, "Keep and evaluate an exponential average of the weights, with this decay.")


def define_secure(define: Definer) -> None:
    effect = "Draw the noise and the samples from ChaCha, under 256-bit keys, and harden the noise's last bits."
    define.switch("secure", True, f"{effect} --nosecure is for simulations.")


def define_run_flags(define: Definer) -> None:
    define.count("seed", None, "Makes the run repeatable, and voids the guarantee against whoever knows it.")
    define.text("out", None, "A new folder for the results. Default: one under runs/.")
    define_device_flags(define)
    define_shared_flags(define)


def define_microbatches(define: Definer) -> None:
    define.count("microbatch_size", None, "Process each batch this many rows at a time, to save memory.")
    define.number(
        "max_memory", None, "The GiB of each device that microbatches must fit. Default: 80% of an accelerator."
    )
    define.switch("two_passes", False, "Go back through scanned layers twice, to save memory. Default: if it must.")


def from_flags(kind: type[Fields], values: flags.FlagValues) -> Fields:
    """A dataclass with the values of the flags that share its fields' names."""
    return kind(**{field.name: values[field.name].value for field in dataclasses.fields(kind) if field.name in values})


def new_folder(values: flags.FlagValues) -> Path:
    """The unused folder that the run will fill. `--out` is set to it."""
    from jaxdp.reports.folders import check_unused, finish_publishing, is_publishing

    values["out"].value = os.path.expanduser(values.out or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    if is_publishing(Path(values.out)):
        finish_publishing(Path(values.out))
    check_unused(Path(values.out))
    return Path(values.out)
