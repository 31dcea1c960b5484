"""Trains a model; with no flags, privately on the embedded digits."""

import json
import sys

from absl import flags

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
from jaxdp.training.settings import Settings


def define_flags(define: Definer) -> None:
    define_training_flags(define, "dpsgd")
    define_microbatches(define)
    define_users(define, "ε is then for a whole user, and --batch_size and --epochs count users.")
    define.count("rows_per_user", None, "The most rows of a user in one step, drawn afresh each time. Default: 16.")


def run(values: flags.FlagValues) -> None:
    settings = from_flags(Settings, values)
    folder, dataset = new_folder(values), open_data(values)

    from jaxdp.reports import run_folder
    from jaxdp.training.run import Run

    training = Run(settings, dataset, values.seed)
    with run_folder.claimed(folder):
        with ProgressBar(training.steps, dataset.held_out_name) as bar:
            outcome = training.train(bar.show)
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
    print(f"{split.capitalize()} accuracy: {result[f'{split}_accuracy']:.2%}")
    if dataset.is_text:
        before, after = result[f"initial_{split}_perplexity"], result[f"{split}_perplexity"]
        print(f"{split.capitalize()} perplexity: {after:.2f}, from {before:.2f}")
    unprotected = (
        f"none, despite its {outcome.claim}" if outcome.claim else "none. The model may reveal its training examples."
    )
    print(f"Privacy: {outcome.guarantee or unprotected}")
