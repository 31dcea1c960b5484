"""Trains a model; with no flags, privately on the embedded digits."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from absl import flags

from jaxdp.cli import devices, resume
from jaxdp.cli.common import Definer, define_microbatches, define_training_flags, from_flags, new_folder
from jaxdp.cli.data import define_data_flags, define_users, open_data, tell_how_read
from jaxdp.cli.progress import ProgressBar, profiling
from jaxdp.errors import InputError
from jaxdp.training.settings import Settings

_TUNABLE = (
    *("learning_rate", "max_norm", "batch_size", "epochs", "clip_rule", "clip_quantile", "optimizer"),
    *("ema_decay", "views", "statistics_share", "discriminator_steps"),
)


def define_flags(define: Definer) -> None:
    define_training_flags(define, "dpsgd")
    define_data_flags(define)
    resume.define_flags(define)
    define.switch("tensorboard", False, "Stream the metrics to TensorBoard, in the run's folder.")
    define_microbatches(define)
    devices.define_host_flags(define)
    define.switch("profile", False, "Trace five steps into private/profile, for Perfetto or XProf.")
    define_users(define, "ε is then for a whole user, and --batch_size and --epochs count users.")
    define.count("rows_per_user", None, "The most rows of a user in one step, drawn afresh each time. Default: 16.")
    search = "NAME=A,B,…: search these values of a flag, all within --epsilon. It may be repeated."
    define.texts("tune", None, f"{search} NAME is one of: {', '.join(_TUNABLE)}.")
    define.number("mean_runs", 10, "For --tune, the expected number of runs. Their actual number is random and secret.")
    define.choice("distribution", "geometric", ["geometric", "logarithmic"], "For --tune, the law of that number.")
    define.count("discriminator_steps", None, "For gan, the private steps between the generator's. Default: 1.")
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


def _census(settings: Settings, key: Any) -> Any:
    from jaxdp.sampling.samplers import needs_true_count
    from jaxdp.training.census import NoisyCensus
    from jaxdp.transforms.keys import secured

    return NoisyCensus(
        settings.epsilon or Settings.USUAL_EPSILON,
        settings.delta,
        secured(key, settings.secure),
        is_count_public=needs_true_count(settings.usual_sampling),
        holds_out_public_rows=settings.private_evaluation is False,
    )


def _watched(training: Any, folder: Path, values: flags.FlagValues, checkpoints: Any, last: Any) -> Any:
    from jaxdp.reports.events import streaming

    done, profile = last.record["step"] if last else 0, folder / "private" / "profile" if values.profile else None
    with (
        streaming(folder, training.dataset.metric, done) if values.tensorboard else contextlib.nullcontext(id) as log,
        ProgressBar(training.steps, training.dataset, done) as bar,
        profiling(profile, training.steps - done) as after,
    ):

        def report(progress: Any) -> None:
            bar.show(progress)
            log(progress)
            after(progress.step - done)

        return training.train(report, checkpoints, last)


def run(values: flags.FlagValues) -> None:
    grid = _grid(values)
    if result_file := resume.finished_result(values):
        print(f"The run in {result_file.parent} has finished already.", file=sys.stderr)
        print(result_file.read_text("utf-8") * values.json, end="")
        return
    last = resume.last_checkpoint(values)
    settings = resume.settings_of(last) if last else from_flags(Settings, values)
    if grid and (values.profile or values.tensorboard):
        raise InputError("--profile and --tensorboard follow one run, and a search has many. Drop them, or --tune.")
    folder = Path(values.out).expanduser() if last else new_folder(values) if devices.is_writer() else None
    key = resume.key_of(values, last)
    reads_exactly = not settings.is_private or (last is not None and last.began_in == 1)
    dataset = open_data(values, streams=True, census=None if reads_exactly else _census(settings, key))
    devices.require_same_job(values, dataset)

    from jaxdp.accounting.selection import RunCount
    from jaxdp.reports import events, folders, run_folder
    from jaxdp.studies.tuning import Tuning
    from jaxdp.training.gan import make_run

    checkpoints = resume.open_checkpoints(values, dataset, key, last)
    if values.tensorboard:
        events.writer_class()
    training: Any
    if grid:
        training = Tuning(settings, grid, RunCount(values.mean_runs, values.distribution), dataset, values.seed)
    else:
        training = make_run(settings, dataset, key)
    if folder is None or not devices.is_writer():
        training.train(**{} if grid else {"checkpoints": checkpoints, "resumed": last})
        return
    with folders.claimed(folder, resumes=last is not None):
        devices.tell_devices()
        tell_how_read(dataset)
        if grid:
            print("Searching. The number of runs is secret, so no progress is shown.", file=sys.stderr)
        outcome = training.train() if grid else _watched(training, folder, values, checkpoints, last)
        result = run_folder.write(folder, values.data, dataset.outline(), outcome, values.tensorboard)
    if outcome.private["nonfinite_gradients"]:
        print(f"Some gradients were not finite and were dropped: see {folder / 'private'}.", file=sys.stderr)
    if outcome.guarantee and outcome.guarantee.evaluation_noise:
        exact = dataset.metric.show(outcome.exact_curve[-1].accuracy, 2)
        print(f"Not private: the exact {dataset.metric} is {exact}.", file=sys.stderr)
    print(f"Wrote {folder}", file=sys.stderr)
    print(json.dumps(result) if values.json else _summary(dataset, outcome, result))


def _summary(dataset: Any, outcome: Any, result: dict[str, Any]) -> str:
    split, lines = dataset.held_out_name, []
    if outcome.grid:
        lines.append(" ".join(["Best run:", *(f"--{name}={vars(outcome.settings)[name]}" for name in outcome.grid)]))
    how = " of a classifier trained on samples alone" * bool(outcome.samples)
    how += ", with noise" * bool(outcome.settings.private_evaluation)
    how += " and each row's error capped" * bool(outcome.settings.private_evaluation and dataset.is_regression)
    margin = f" ± {dataset.metric.show(2 * outcome.metric_noise, 2)}" if outcome.metric_noise else ""
    lines.append(f"{dataset.metric}{how}: {dataset.metric.show(outcome.curve[-1].accuracy, 2)}{margin}")
    if dataset.is_regression:
        lines.append(f"{split} RMSE{how}: {result[f'{split}_rmse']:.5g}")
    if dataset.is_text:
        before = result.get(f"initial_{split}_perplexity")
        lines.append(
            f"{split} perplexity{how}: {result[f'{split}_perplexity']:.2f}" + (f", from {before:.2f}" if before else "")
        )
    none = (
        f"none, despite its {outcome.claim}" if outcome.claim else "none. The model may reveal its training examples."
    )
    return "\n".join(line[0].upper() + line[1:] for line in [*lines, f"Privacy: {outcome.guarantee or none}"])
