"""Reads a run's data as its settings ask: with its model's tokenizer, and with noisy facts if it is
private.
"""

import dataclasses
import functools
import os

from jaxdp.data.census import Census
from jaxdp.data.dataset import Dataset
from jaxdp.data.options import DataOptions
from jaxdp.data.sources import is_public, load, locate
from jaxdp.errors import InputError
from jaxdp.mechanisms.flags import USUAL_EPSILON
from jaxdp.models.catalog import spec_of, tokenizer_for
from jaxdp.models.saved import read_result
from jaxdp.models.tokenizer import words_in
from jaxdp.sampling.samplers import needs_true_count
from jaxdp.training.census import NoisyCensus
from jaxdp.training.settings import Settings
from jaxdp.transforms.keys import Key, secured


def read_data(
    data: str | os.PathLike[str],
    settings: Settings,
    options: DataOptions | None = None,
    seed: Key | None = None,
) -> Dataset:
    """Reads data as `jaxdp train` does.

    Guarantee: under a mechanism with noise, the data's size, types and classes come from noisy
    counts. A job on this data set charges them to its ε.

    Args:
        data: as for `--data`.
        settings: those of the run, which give the model, the users and the budget.
        options: how to read the file.
        seed: makes the noise repeatable. The guarantee fails against whoever knows it.

    Returns:
        The data set, for `prepare`.

    Example:
        >>> read_data("digits", Settings()).count
        1437
    """
    return read_with(os.fspath(data), settings, options, make_census(settings, seed))


def make_census(settings: Settings, seed: Key | None) -> Census | None:
    if not settings.mechanism.adds_noise:
        return None
    return NoisyCensus(
        settings["epsilon"] or USUAL_EPSILON,
        settings["delta"],
        secured(seed, settings["secure"]),
        is_count_public=needs_true_count(settings.sampling),
        holds_out_public_rows=settings["private_evaluation"] is False,
    )


def read_with(
    data: str, settings: Settings, options: DataOptions | None, census: Census | None
) -> Dataset:
    """Without a `census` the facts are exact. A published data set needs none."""
    if settings["features"] and settings["mechanism"] != "none":
        _check_other_data(settings["features"], data)
    model = settings["model"] or "gpt"
    vocabulary = functools.partial(tokenizer_for, model)
    spec, options = spec_of(model), options or DataOptions()
    words = words_in if spec.reads_words else None
    # A user's model may expect raw units, and a generator's samples must be in them.
    may_scale = not (spec.runs_user_code or spec.generates or is_public(data))
    is_open = options.scale_inputs is None and options.encoding > 1
    if may_scale and is_open and locate(data, options)[0] == "arrays":
        options = dataclasses.replace(options, scale_inputs=True)
    if spec.generates and options.scale_inputs:
        raise InputError("--model=gan makes samples in the data's own units. Drop --scale_inputs.")
    return load(
        data, options, vocabulary, settings["users"], None if is_public(data) else census, words
    )


def _check_other_data(source: str, data: str) -> None:
    """The frozen layers are published with the head, and its ε does not cover what they learnt."""
    trained_on = str(read_result("features", source).get("settings", {}).get("data"))
    if len({os.path.realpath(os.path.expanduser(name)) for name in (trained_on, data)}) == 1:
        raise InputError(
            f"--features={source} was trained on --data={data}, so no ε would hold. "
            "Train it on public data."
        )
