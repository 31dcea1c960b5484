"""The settings of a training run, in the groups that `--help` shows. Each field is also a flag."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jaxdp.accounting.guarantee import SAMPLINGS
from jaxdp.mechanisms import MECHANISMS
from jaxdp.models import MODELS

AUGMENTATIONS = ("shift", "flip")
Factors = tuple[float, ...]


def option(default: Any, help: str, choices: Iterable[str] | None = None) -> Any:
    """A field with its flag's help. A default of None is filled in later, as the help says."""
    return dataclasses.field(default=default, metadata={"help": help, "choices": choices})


@dataclasses.dataclass(frozen=True)
class MainOptions:
    """What to train"""

    model: str | None = option(
        None,
        f"{', '.join(MODELS)}, FILE.py:FUNCTION for your own, or hf:NAME for a pretrained one. "
        "Only train and audit take gan. Default: linear, or gpt for text.",
    )
    mechanism: str = option("dpsgd", "How training is protected. blogs guarantees nothing.", MECHANISMS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MechanismOptions:
    """Privacy"""

    epsilon: float | None = option(None, "The ε that the run may spend, or that blogs may claim. Default: 3.")
    delta: float | None = option(None, "δ, under 1/N. Default: 1e-5, or 1/(10N) from 100,000 examples up.")
    noise_multiplier: float | None = option(None, "The noise in units of the clip norm, in place of --epsilon.")
    max_norm: float | None = option(None, "The clip norm. Default: 0.1, or 1 for gan and tables.")
    sampling: str | None = option(
        None,
        "How batches are drawn; each way has its own accounting, and federate refuses fixed. "
        "Default: poisson, or shuffle with --buffers.",
        SAMPLINGS,
    )
    clip_rule: str | None = option(
        None, "flat, automatic, per_layer or adaptive; or several, with commas. Default: flat."
    )
    clip_quantile: float | None = option(
        None, "The share of the gradients that an adaptive norm leaves whole. Default: 0.8."
    )
    statistics_share: float | None = option(
        None, "The share of the budget for whitening and a label's scale. Default: 0.1."
    )
    noise_schedule: Factors | None = option(
        None, "Factors on the noise, each for an equal share of the steps, as 1,0.8,0.6."
    )
    batch_schedule: Factors | None = option(
        None, "Factors on --batch_size, each for an equal share of the steps, as 1,0.8,0.6."
    )
    norm_schedule: Factors | None = option(
        None, "Factors on --max_norm, each for an equal share of the steps, as 1,0.8,0.6."
    )
    noise_decay: float | None = option(
        None, "Multiply the noise by this when the validation loss stalls, and stop sooner."
    )
    bands: int | None = option(
        None, "For dpftrl, correlate the noise over this many steps. Default: the best, up to 64."
    )
    buffers: int | None = option(
        None, "For dpftrl, correlate it over the whole run, with this many copies of the model."
    )
    block_size: int | None = option(
        None, "For a shuffle, one block size for all tensors. Default: each one's, from --epsilon."
    )
    padded_blocks: bool = option(False, "Shuffle as the DP-BloGS author's code does, which drops values.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GuaranteeOptions:
    """What the guarantee covers"""

    users: str | None = option(
        None,
        "Each row's user: a table's column, an .npz array, a .jsonl field, or speaker, for a play in a .txt. "
        "ε is then for a whole user, and --batch_size and --epochs count users.",
    )
    rows_per_user: int | None = option(
        None, "The most rows of a user in one step, drawn afresh each time. Default: 16."
    )
    private_evaluation: bool | None = option(
        None,
        "Noise the held-out metrics, so that ε covers those rows. --noprivate_evaluation declares them public. "
        "Default: on, except for digits and tfds:NAME.",
    )
    secure: bool = option(
        True,
        "Draw the noise and the samples from ChaCha, under 256-bit keys, and harden the noise's last bits. "
        "--nosecure is for simulations.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """The optimizer"""

    batch_size: int | None = option(
        None, "The (expected) batch size. Default: the model's, up to a quarter of the data."
    )
    epochs: float | None = option(None, "The run's length, in passes over the data. Default: the model's.")
    optimizer: str | None = option(
        None,
        "sgd has momentum 0.9, and corrected_adam allows for the noise. Default: the model's.",
        ("sgd", "adam", "corrected_adam"),
    )
    learning_rate: float | None = option(None, "The peak learning rate. Default: the model's.")
    schedule: str = option("cooldown", "cooldown takes the rate to 0 over the last fifth.", ("cooldown", "constant"))
    ema_decay: float | None = option(None, "Keep and evaluate an exponential average of the weights, with this decay.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The model and its inputs"""

    lora_rank: int | None = option(None, "Train only adapters of this rank on a pretrained model.")
    features: str | None = option(
        None, "The folder of a run on public data. --model is then a head on its frozen layers."
    )
    whiten: bool | None = option(
        None, "Decorrelate the inputs by noisy statistics. Default: for scatternet and --features."
    )
    augment: str | None = option(None, "shift, flip, or shift,flip: random changes to each image.")
    views: int | None = option(
        None, "For --augment, the views of an example that are averaged and then clipped. Default: 4."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExecutionOptions:
    """Speed and memory"""

    dtype: str = option(
        "float32", "The type that the model computes in. Weights stay float32.", ("float32", "bfloat16")
    )
    scan_layers: bool = option(False, "For gpt and hf:NAME, stack the layers, so that one is compiled for all.")
    remat: bool = option(False, "For gpt and hf:NAME, recompute each layer in the backward pass, to save memory.")
    microbatch_size: int | None = option(None, "Process each batch this many rows at a time, to save memory.")
    max_memory: float | None = option(
        None, "The GiB of each device that microbatches must fit. Default: 80% of an accelerator."
    )
    two_passes: bool = option(False, "Go back through scanned layers twice, to save memory. Default: if it must.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GANOptions:
    """For --model=gan"""

    discriminator_steps: int | None = option(None, "The private steps between the generator's. Default: 1.")
    fake_batch_size: int | None = option(None, "The fakes in each step. Default: --batch_size.")
    label_prior: Factors | None = option(None, "A public weight for each class, with commas. Default: even.")
    num_samples: int | None = option(None, "The rows of samples.npz. Default: as many as the data has.")


GROUPS = MainOptions, MechanismOptions, GuaranteeOptions, OptimizerOptions, ModelOptions, ExecutionOptions, GANOptions


def names_in(group: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(group)]


ALL_NAMES = [name for group in GROUPS for name in names_in(group)]
