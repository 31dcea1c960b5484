"""Trains a model, and ranks every training example by how much the model exposes it."""

import json
import sys

from absl import flags

from jaxdp.cli.common import Definer, define_run_flags, from_flags, new_folder, settings_from
from jaxdp.cli.data import define_data_flags, open_data, tell_how_read
from jaxdp.cli.devices import tell_devices
from jaxdp.cli.progress import RunsBar
from jaxdp.studies.settings import AGGREGATIONS, Defence, Scoring

# A study trains many models, and keeps no ledger. So each step must be like the last.
_SETTINGS = (
    *("model", "mechanism", "epsilon", "delta", "noise_multiplier", "max_norm", "sampling", "clip_rule"),
    *("clip_quantile", "block_size", "padded_blocks", "batch_size", "epochs", "optimizer", "learning_rate"),
    *("schedule", "lora_rank", "dtype", "scan_layers", "remat"),
)


def define_flags(define: Definer) -> None:
    define_data_flags(define)
    define.settings(_SETTINGS, mechanism="none")
    define_run_flags(define)
    define.title = "Scores"
    define.number("ridge", Scoring.ridge, "GNQ's λ.")
    aggregation = "How an example's scores over the run become one. log_sum adds up log(1 + GNQ)."
    define.choice("aggregation", Scoring.aggregation, list(AGGREGATIONS), aggregation)


def run(values: flags.FlagValues, defence: Defence | None = None) -> None:
    settings = settings_from(values)
    folder, dataset = new_folder(values), open_data(values)

    from jaxdp.reports import exposure_folder, folders
    from jaxdp.studies.exposure import Study

    study = Study(settings, dataset, from_flags(Scoring, values), defence, values.seed)
    tell_devices()
    tell_how_read(dataset)
    with folders.claimed(folder):
        with RunsBar(study.num_runs) as bar:
            exposure = study.run(bar.advance)
        result = exposure_folder.write(folder, values.data, dataset, exposure, values.seed)
    print(f"Wrote {folder}. Everything in it is as sensitive as the training data.", file=sys.stderr)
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
