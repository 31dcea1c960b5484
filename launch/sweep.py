"""Runs a jaxdp command over flags and seeds, and gathers a table. Finished runs are not made again.

python launch/sweep.py --out=runs/sweep --vary=epsilon=1,3,8 --seeds=3 -- train --model=mlp
"""

import csv
from pathlib import Path

import jobs
from absl import flags
from grid import Grid

from jaxdp import InputError

VARY = flags.DEFINE_multi_string(
    "vary", [], 'NAME=A,B,…: a flag\'s values. Put "" round one that holds a comma.'
)
SEEDS = flags.DEFINE_integer("seeds", 3, "The runs of each combination.", lower_bound=1)
METRICS = flags.DEFINE_multi_string(
    "metric", [], "A field of result.json, such as curve.-1.loss. The first is drawn."
)
OUT = flags.DEFINE_string("out", "runs/sweep", "The folder for the runs, their logs and the table.")


def varied(entries: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for entry in entries:
        name, _, listed = entry.strip().lstrip("-").partition("=")
        name = name.strip().lower()
        values = filter(
            None,
            map(
                str.strip, next(csv.reader([" ".join(listed.splitlines())], skipinitialspace=True))
            ),
        )
        found[name] = list(dict.fromkeys([*found.get(name, []), *values]))
        if not (name and found[name]):
            raise InputError(f"--vary={entry} is not NAME=A,B,… Write it as --vary=epsilon=1,3,8.")
    return found


def main(arguments: list[str]) -> list[jobs.Job]:
    if not arguments:
        raise InputError(
            "There is no command to sweep. End the line with one, as in: -- train --model=mlp"
        )
    grid = Grid(arguments, varied(VARY.value), SEEDS.value, METRICS.value)
    out = Path(OUT.value).expanduser()
    failed = jobs.run(grid.jobs(out, jobs.spans_processes()), out / "logs")
    if not jobs.DRY_RUN.value:
        print(grid.gather(out))
    return failed


if __name__ == "__main__":
    jobs.start(main)
