"""The time and memory that a private run takes to load a table, at one size and at ten times that.

python experiments/benchmarks/table_load.py --size=cpu
"""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from common import experiment
from common.tables import Row
from jaxdp.training import Settings, read_data

ROWS = {"smoke": 2000, "cpu": 100_000, "paper": 1_000_000}


def make_table(rows: int) -> pa.Table:
    """Four columns of distinct numbers, four of whole ones, six of categories, and a label."""
    random, words = np.random.default_rng(0), np.array([f"kind {number}" for number in range(20)])
    columns = [
        *random.normal(0, 100, (4, rows)).round(4),
        *random.integers(100, size=(4, rows)),
        *random.choice(words, (6, rows)),
        random.choice(["no", "yes"], rows),
    ]
    return pa.table({f"c{number}": column for number, column in enumerate(columns)})


def peak_mib() -> float:
    """On Linux."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(path: Path) -> Row:
    settings = Settings()
    read_data("digits", settings, seed=0)  # so that starting JAX is not counted
    before, started = peak_mib(), time.perf_counter()
    read_data(str(path), settings, seed=0)
    return {"seconds": time.perf_counter() - started, "added_peak_mib": peak_mib() - before}


def run(scratch: Path) -> Iterator[Row]:
    for suffix, write in ("csv", csv.write_csv), ("parquet", parquet.write_table):
        for rows in ROWS[experiment.SIZE.value], 10 * ROWS[experiment.SIZE.value]:
            write(make_table(rows), path := scratch / f"{rows}.{suffix}")
            # Each has its own peak.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found = (
                    measure(path)
                    if experiment.is_smoke()
                    else process.submit(measure, path).result()
                )
            yield {"format": suffix, "rows": rows, "file_mib": path.stat().st_size / 2**20, **found}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        experiment.write(
            "table_load", list(run(Path(scratch))), panels="format", labels=["rows"], bars="seconds"
        )


if __name__ == "__main__":
    experiment.start(main)
