"""Applies a finished run, with its preprocessing, to new data."""

import json
import os
import sys
from pathlib import Path

from absl import flags

from jaxdp.cli.common import from_flags
from jaxdp.cli.definer import Definer
from jaxdp.data.options import DataOptions
from jaxdp.errors import InputError


def define_run_flags(define: Definer) -> None:
    define.text(
        "run",
        None,
        "The folder that train wrote. Default: the newest under runs/ that keeps a model.",
    )
    define.text(
        "model",
        None,
        "FILE.py:FUNCTION, for a run of your own model. A run's folder never runs code itself.",
    )


def define_flags(define: Definer) -> None:
    define_run_flags(define)
    define.text(
        "data",
        None,
        "New data like the run's, with or without labels. Default: for digits, its test rows.",
    )
    define.count("num_tokens", 32, "For text, the most tokens to add to each prompt.")
    define.text("out", None, "A new CSV file for the predictions. Default: standard output.")
    define.switch("json", False, "Print the predictions as JSON, with a list for each column.")
    define.groups(DataOptions, only=("header", "decimal"))


def run(values: flags.FlagValues) -> None:
    out = None if values.out is None else Path(os.path.expanduser(values.out))
    if out and (out.exists() or not out.parent.is_dir()):
        raise InputError(
            f"--out={out} exists already, or its folder does not. Name a new file in a folder."
        )
    source = newest_run() if values.run is None else values.run

    import numpy as np

    from jaxdp.reports.folders import replacing
    from jaxdp.reports.sheets import write_csv
    from jaxdp.serving.finished import load_run

    columns, notes = load_run(source, values.model).predict_file(
        values.data, from_flags(DataOptions, values), values.num_tokens
    )
    count = len(columns["index"])
    print(
        *notes, f"Applied {source} to {count:,} row{'s' * (count != 1)}.", sep="\n", file=sys.stderr
    )
    if out:
        with (
            replacing(out, mode=0o600) as partial,
            partial.open("w", newline="", encoding="utf-8", errors="replace") as file,
        ):
            write_csv(file, columns)
    if values.json:
        listed = {
            name: column.tolist() if isinstance(column, np.ndarray) else list(column)
            for name, column in columns.items()
        }
        print(json.dumps({"format_version": 1} | listed))
    elif not out:
        write_csv(sys.stdout, columns)


def newest_run() -> str:
    kept = [
        path for name in ("weights.safetensors", "model") for path in Path("runs").glob(f"*/{name}")
    ]
    finished = [result for path in kept if (result := path.parent / "result.json").exists()]
    if not finished:
        raise InputError(
            "There is no finished run under runs/. Run `jaxdp train` first, or give --run=FOLDER."
        )
    return str(max(finished, key=lambda result: result.stat().st_mtime).parent)
