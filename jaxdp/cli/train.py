"""Trains a model; with no flags, privately on the embedded digits."""

import dataclasses
import json
import os
import sys
import time
from pathlib import Path

from absl import flags

from jaxdp.cli.common import Definer, define_shared_flags
from jaxdp.cli.progress import ProgressBar
from jaxdp.training.settings import Settings


def define_flags(define: Definer) -> None:
    define.text("data", "digits", "digits, tfds:NAME, an .npz file, or a folder of IDX files.")
    define.text("model", None, "linear, mlp, cnn, deep_cnn, resnet or gpt. Default: linear, or gpt for tokens.")
    define.choice("mechanism", "dpsgd", ["dpsgd", "none"], "How training is protected.")
    define.number("epsilon", None, "The ε that the whole run may spend. Default: 3.")
    define.number("noise_multiplier", None, "The noise in units of the clip norm, in place of --epsilon.")
    define.number("max_norm", None, "The clip norm. Default: 0.1.")
    define.count("batch_size", None, "The (expected) batch size. Default: the model's, up to a quarter of the data.")
    define.count("microbatch_size", None, "Process each batch this many rows at a time, to save memory.")
    define.number("epochs", None, "The run's length, in passes over the data. Default: the model's.")
    define.choice("optimizer", None, ["sgd", "adam"], "sgd has momentum 0.9. Default: the model's.")
    define.number("learning_rate", None, "The peak learning rate. Default: the model's.")
    define.choice("schedule", "cooldown", ["cooldown", "constant"], "cooldown takes the rate to 0 over the last fifth.")
    define.count("validation_size", None, "Evaluate on this many held-out training rows, not on the test split.")
    define.count("seed", None, "Makes the run repeatable, and voids the guarantee against whoever knows it.")
    define.text("out", None, "A new folder for the results. Default: one under runs/.")
    define_shared_flags(define)


def run(values: flags.FlagValues) -> None:
    settings = Settings(**{field.name: getattr(values, field.name) for field in dataclasses.fields(Settings)})
    folder = Path(os.path.expanduser(values.out or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"))

    from jaxdp.data.load import load
    from jaxdp.reports import run_folder
    from jaxdp.training.run import Run

    run_folder.check_unused(folder)
    dataset = load(values.data)
    if values.validation_size is not None:
        dataset = dataset.with_validation(values.validation_size)
    training = Run(settings, dataset, values.seed)
    with run_folder.claimed(folder):
        with ProgressBar(training.steps, dataset.held_out_name) as bar:
            outcome = training.train(bar.show)
        result = run_folder.write(folder, values.data, dataset, outcome)
    if outcome.private["nonfinite_gradients"]:
        print(f"Some gradients were not finite and were dropped: see {folder / 'private'}.", file=sys.stderr)
    print(f"Wrote {folder}", file=sys.stderr)
    if values.json:
        print(json.dumps(result))
        return
    split = dataset.held_out_name
    print(f"{split.capitalize()} accuracy: {result[f'{split}_accuracy']:.2%}")
    if dataset.is_text:
        print(f"{split.capitalize()} perplexity: {result[f'{split}_perplexity']:.2f}")
    print(f"Privacy: {outcome.guarantee or 'none. The model may reveal its training examples.'}")
