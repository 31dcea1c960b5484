"""Trains a model, and ranks every training example by how much the model exposes it."""

import json
import sys
from pathlib import Path

from absl import flags

from jaxdp.cli import resume
from jaxdp.cli.common import define_run_flags, from_flags, new_folder
from jaxdp.cli.data import define_data_flags, open_data, tell_how_read
from jaxdp.cli.definer import Definer
from jaxdp.cli.devices import tell_devices
from jaxdp.cli.progress import RunsBar
from jaxdp.options import fields_by_flag
from jaxdp.studies.settings import Defence, Scoring
from jaxdp.training.config import DEFAULTS, GROUPS, GANConfig

FIRST_FLAGS = (
    "data",
    "label",
    "users",
    "model",
    "epochs",
    "batch_size",
    "learning_rate",
    "mechanism",
    "out",
    "json",
)
# A study publishes nothing under a guarantee, and has no use for a generator.
_SETTINGS = DEFAULTS.keys() - {"private_evaluation", *fields_by_flag(GANConfig)}


def define_flags(define: Definer) -> None:
    define.groups(Scoring)
    define_data_flags(define)
    define.groups(*GROUPS, only=_SETTINGS, mechanism="none")
    define_run_flags(define)
    resume.define_flags(define)


def run(values: flags.FlagValues, defends: bool = False) -> None:
    if resume.has_finished(values):
        return
    command = "defend" if defends else "score"
    last = resume.last_checkpoint(command, values)
    settings = resume.settings_of(values, last)
    defence = from_flags(Defence, values) if defends else None
    folder = Path(values.out).expanduser() if last else new_folder(values)
    dataset, key = open_data(values, settings), resume.key_of(values, last)

    from jaxdp.reports import exposure_folder, folders
    from jaxdp.studies.exposure import Study

    checkpoints = resume.open_checkpoints(command, values, dataset, key, last)
    study = Study(settings, dataset, from_flags(Scoring, values), defence, key, checkpoints)
    tell_devices()
    tell_how_read(dataset)
    with folders.claimed(folder, resumes=last is not None):
        with RunsBar(study.num_runs) as bar:
            exposure = study.run(bar.advance)
        result = exposure_folder.write(folder, values.data, dataset, exposure, values.seed)
    print(
        f"Wrote {folder}. Everything in it is as sensitive as the training data.", file=sys.stderr
    )
    if values.json:
        print(json.dumps(result))
        return
    accuracy = f"{dataset.metric.title}: {dataset.metric.show(exposure.final.accuracy, 2)}"
    if defence:
        before = dataset.metric.show(exposure.before.accuracy, 2)
        accuracy += f" after dropping {result['num_dropped']:,} examples, and {before} before"
    top = dataset.row_numbers()[(-exposure.before.scores).argsort(kind="stable")[:10]]
    print(accuracy)
    print(f"Most exposed rows: {', '.join(map(str, top))}")
    print("Privacy: none. GNQ is a ranking, not a guarantee.")
    print(f"Report: {folder / 'report.html'}")
