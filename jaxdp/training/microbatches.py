"""How many examples the trainer differentiates at a time."""

import math
from collections.abc import Callable

import jax
import numpy as np

from jaxdp.data.dataset import Dataset
from jaxdp.devices.mesh import padded_rows
from jaxdp.errors import InputError
from jaxdp.models.gpt import GPT
from jaxdp.models.llama import Llama
from jaxdp.models.lstm import LSTM
from jaxdp.models.model import Model
from jaxdp.sampling.buckets import SHORTEST_EDGE, with_room
from jaxdp.training.settings import Settings

_ROWS_AT_ONCE, _WIDE_ROWS_AT_ONCE, _VALUES_AT_ONCE = 256, 32, 2**21
_TEXTS_AT_ONCE = 16
_TOKENS_AT_ONCE = 1024  # for a pretrained model, whose logits take the most memory
_USABLE_SHARE = 0.8  # the rest is for the first weights, evaluation and fragmentation
_MOST_GROWTH = 16  # of the rows, from one probe to the next
_SMALLER = "mesh=fsdp, --remat with --scan_layers, or a smaller model."


class TooLargeError(InputError):
    """Not even one example fits a device."""


def usual_size(settings: Settings, shape: tuple[int, ...]) -> int | None:
    """For resolved settings and inputs of `shape`. None takes each batch whole.

    Under a `memory_limit` it is the most that `fitting_rows` tries.
    """
    if settings.microbatch_size:
        return settings.microbatch_size
    batch_size, rows = int(settings.batch_size or 0), (settings.rows_per_user or 1) * (settings.views or 1)
    if memory_limit(settings):
        return with_room(batch_size) if settings.is_private else batch_size
    spec = settings.spec
    if spec.is_pretrained:
        return max(1, _TOKENS_AT_ONCE // (rows * shape[0]))
    if spec.is_heavy:
        return min(max(1, _WIDE_ROWS_AT_ONCE // rows), batch_size)
    if rows > 1 or settings.users:
        return min(max(1, _ROWS_AT_ONCE // rows), batch_size)
    # On a CPU, convolutions run a quarter faster about 256 rows at a time, and wide inputs if they fit the cache.
    convolves = spec.takes == "images" and (
        spec.has_hidden_layers or settings.augment
    )  # else features are computed once
    count = round(batch_size / _ROWS_AT_ONCE if convolves else batch_size * math.prod(shape) / _VALUES_AT_ONCE)
    return None if count < 2 or jax.default_backend() != "cpu" else math.ceil(with_room(batch_size) / count)


def size_in_buckets(batch_size: int) -> int:
    """A CPU is quicker while activations stay in its cache, and small microbatches need little padding."""
    return min(with_room(batch_size), _TEXTS_AT_ONCE) if jax.default_backend() == "cpu" else with_room(batch_size)


def lengths_of_rows(model: Model, dataset: Dataset, settings: Settings) -> np.ndarray | None:
    """Up to each row's last label, for a model that no later token can change.

    Whether there are lengths must not follow the rows: it picks the step, whose rounding after the noise is published.
    """
    if settings.users or dataset.is_streamed or not isinstance(model.module, GPT | Llama | LSTM):
        return None
    counted = dataset.train.labels >= 0
    width = counted.shape[1]
    if width <= SHORTEST_EDGE:
        return None
    return np.where(counted.any(axis=1), width - counted[:, ::-1].argmax(axis=1), 0)


def memory_limit(settings: Settings) -> int | None:
    """The bytes that a step may take on each device. A CPU reports none."""
    if settings.microbatch_size or settings.max_memory:
        return int(settings.max_memory * 2**30) if settings.max_memory else None
    memory = jax.local_devices()[0].memory_stats() or {}
    return int(_USABLE_SHARE * memory.get("bytes_limit", 0)) or None


def fitting_rows(bytes_at: Callable[[int], int], rows: int, limit: int) -> int:
    """The size of a few equal microbatches of `rows` that each compile within `limit`.

    It probes upwards, because a GPU's compiler tries its kernels out, and itself runs out of memory on a large step.
    """
    least = padded_rows(1)
    try:
        first = bytes_at(least)
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise TooLargeError(f"Even one example at a time, a step does not compile ({cause}). Use {_SMALLER}") from error
    if first > limit:
        raise TooLargeError(
            f"Even one example at a time, a step takes {first / 2**30:.3g} GiB of {limit / 2**30:.3g}. "
            f"Raise max_memory=GIB, or use {_SMALLER}"
        )
    size, needed, ceiling = least, first, padded_rows(rows)
    while True:
        most = min(_MOST_GROWTH * size, ceiling)
        if needed > first:  # memory grows about in line with the rows
            most = min(most, least + (size - least) * (limit - first) // (needed - first))
        trial = padded_rows(math.ceil(rows / math.ceil(rows / (most - most % least))))
        if trial <= size:
            return size
        try:
            found: float = bytes_at(trial)
        except jax.errors.JaxRuntimeError:
            found = math.inf
        if found <= limit:
            size, needed = trial, int(found)
        else:
            ceiling = (size + trial) // 2
