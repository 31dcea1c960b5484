"""Trains a model; with no flags, privately on the embedded digits."""

import json
import sys
from pathlib import Path
from typing import Any

from absl import flags

from jaxdp.cli import devices
from jaxdp.cli.common import (
    Definer,
    define_microbatches,
    define_training_flags,
    define_users,
    from_flags,
    new_folder,
    note_held_out,
    open_data,
)
from jaxdp.cli.progress import ProgressBar
from jaxdp.errors import InputError
from jaxdp.training.settings import Settings

_TUNABLE = (
    *("learning_rate", "max_norm", "batch_size", "epochs", "clip_rule", "clip_quantile", "optimizer"),
    *("ema_decay", "views", "statistics_share", "discriminator_steps"),
)


def define_flags(define: Definer) -> None:
    define_training_flags(define, "dpsgd")
    define_microbatches(define)
    devices.define_host_flags(define)
    define.switch("profile", False, "Trace five steps into private/profile, for Perfetto or XProf.")
    define_users(define, "ε is then for a whole user, and --batch_size and --epochs count users.")
    define.count("rows_per_user", None, "The most rows of a user in one step, drawn afresh each time. Default: 16.")
    define.texts("tune", None, "NAME=A,B,…: search these values of a flag, all within --epsilon. It may be repeated.")
    define.number("mean_runs", 10, "For --tune, the expected number of runs. Their actual number is random and secret.")
    define.choice("distribution", "geometric", ["geometric", "logarithmic"], "For --tune, the law of that number.")
    define.count("discriminator_steps", None, "For gan, the private steps between the generator's. Default: 5.")
    define.count("fake_batch_size", None, "For gan, the fakes in each step. Default: --batch_size.")
    define.factors("label_prior", None, "For gan, a public weight for each class, with commas. Default: even.")
    define.count("num_samples", None, "For gan, the rows of samples.npz. Default: as many as the data has.")


def _grid(values: flags.FlagValues) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for entry in values.tune or ():
        name, _, listed = entry.partition("=")
        name = name.strip().lower().lstrip("-")
        if name not in _TUNABLE or not listed.strip():
            raise InputError(f"tune={entry} is not NAME=A,B,… Use one of: {', '.join(_TUNABLE)}.")
        if values[name].present or name in grid:
            raise InputError(f"tune={entry} searches a flag that is also given. Drop one of them.")
        try:
            grid[name] = list(dict.fromkeys(values[name].parser.parse(item.strip()) for item in listed.split(",")))
        except ValueError as error:
            raise InputError(f"tune={entry} has a bad value: {error}. Put commas between the values.") from error
    if not grid and (values["mean_runs"].present or values["distribution"].present):
        raise InputError("--mean_runs and --distribution are for a search. Give tune=learning_rate=1,2,4.")
    return grid


def _watched(training: Any, profile: Path | None) -> Any:
    bar = ProgressBar(training.steps, training.dataset.held_out_name)
    with bar, devices.profiling(profile, training.steps) as after:

        def report(progress: Any) -> None:
            bar.show(progress)
            after(progress.step)

        return training.train(report)


def run(values: flags.FlagValues) -> None:
    grid = _grid(values)
    settings = from_flags(Settings, values)
    if grid and values.profile:
        raise InputError("--profile traces one run, and a search has many. Drop one of --profile and --tune.")
    folder, dataset = new_folder(values) if devices.is_writer() else None, open_data(values, streams=True)
    devices.require_same_job(values, dataset)

    from jaxdp.accounting.selection import RunCount
    from jaxdp.reports import run_folder
    from jaxdp.studies.tuning import Tuning
    from jaxdp.training.gan import make_run

    training: Any
    if grid:
        training = Tuning(settings, grid, RunCount(values.mean_runs, values.distribution), dataset, values.seed)
    else:
        training = make_run(settings, dataset, values.seed)
    if folder is None:
        training.train()
        return
    with run_folder.claimed(folder):
        if grid:
            print("Searching. The number of runs is secret, so no progress is shown.", file=sys.stderr)
            outcome = training.train()
        else:
            outcome = _watched(training, folder / "private" / "profile" if values.profile else None)
        result = run_folder.write(folder, values.data, dataset, outcome)
    if outcome.private["nonfinite_gradients"]:
        print(f"Some gradients were not finite and were dropped: see {folder / 'private'}.", file=sys.stderr)
    if outcome.guarantee:
        note_held_out(dataset)
    print(f"Wrote {folder}", file=sys.stderr)
    if values.json:
        print(json.dumps(result))
        return
    split = dataset.held_out_name
    if grid:
        print("Best run:", *(f"--{name}={vars(outcome.settings)[name]}" for name in grid))
    judged = " of a classifier trained on samples alone" if outcome.samples else ""
    print(f"{split.capitalize()} accuracy{judged}: {result[f'{split}_accuracy']:.2%}")
    if dataset.is_text:
        before, after = result[f"initial_{split}_perplexity"], result[f"{split}_perplexity"]
        print(f"{split.capitalize()} perplexity: {after:.2f}, from {before:.2f}")
    unprotected = (
        f"none, despite its {outcome.claim}" if outcome.claim else "none. The model may reveal its training examples."
    )
    print(f"Privacy: {outcome.guarantee or unprotected}")
