"""A jaxdp command over every combination of some flags and seeds: its jobs, and the table of their
results.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from jobs import Job

from common.results import over_seeds, save
from common.tables import Row
from jaxdp import InputError
from jaxdp.accounting.guarantee import round_up
from jaxdp.cli.main import parse

MOST_RUNS = 10_000
_NOT_METRICS = (
    "format_version",
    "claimed_epsilon",
    "delta",
    "confidence",
    "highest_possible_bound",
)
_PRIVACY = ("stated_epsilon", "stated_delta", "unit", "neighbouring", "claimed_epsilon")
_CAVEAT = (
    "Each ε is one seeded run's. "
    "None covers the choice among runs, or holds against whoever knows the seed."
)


@dataclasses.dataclass(frozen=True)
class Grid:
    """`metrics` are fields of result.json, with dots between levels.

    By default they are its top-level figures.

    A list's entry is named by its place, or by some of its values with + between them.
    """

    arguments: Sequence[str]
    varied: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    seeds: int = 3
    metrics: Sequence[str] = ()

    def points(self) -> Iterator[tuple[dict[str, str], list[str]]]:
        """Each combination, with its arguments."""
        if (
            count := functools.reduce(operator.mul, map(len, self.varied.values()), self.seeds)
        ) > MOST_RUNS:
            raise InputError(
                f"This sweep has {count:,} runs, past the limit of {MOST_RUNS:,}. "
                "Vary fewer values."
            )
        for values in itertools.product(*self.varied.values()):
            point = dict(zip(self.varied, values, strict=True))
            yield point, [*self.arguments, *(f"--{name}={value}" for name, value in point.items())]

    def jobs(self, out: Path, distributed: bool = False) -> list[Job]:
        return [
            job
            for _, jobs in self._jobs_by_point(out, ["--distributed"] * distributed)
            for job in jobs
        ]

    def gather(self, out: Path) -> str:
        """Writes the finished runs' means and 95% intervals as sweep.json, .md and .png, and
        returns the table.
        """
        rows: list[Row] = []
        for point, jobs in self._jobs_by_point(out, []):
            results = [_read(job.marker) for job in jobs if job.marker.exists()]
            named = {"command": self.arguments[0], **point, "runs": len(results)}
            rows += over_seeds(
                (named | _privacy(one) | self._figures(one) for one in results), *named, *_PRIVACY
            )
        figures = [name for name, cell in rows[0].items() if isinstance(cell, dict)] if rows else []
        if not figures:
            return (
                "No finished run has a figure to gather. "
                "If some have finished, name one with --metric."
            )
        table = save(
            out / "sweep", rows, panels="command", labels=list(self.varied), bars=figures[0]
        )
        if any("stated_epsilon" in row for row in rows):
            (out / "sweep.md").write_text(table := f"{table}\n{_CAVEAT}\n", encoding="utf-8")
        return table

    def _jobs_by_point(
        self, out: Path, extra: list[str]
    ) -> Iterator[tuple[dict[str, str], list[Job]]]:
        for point, arguments in self.points():
            # Named by the flags' values, so that changed flags find no old result, and reordered
            # ones do.
            digest = hashlib.sha256(
                repr(_given(arguments, extra, self.varied)).encode()
            ).hexdigest()[:12]
            jobs = []
            for seed in range(self.seeds):
                attempts = (
                    out / "runs" / digest / f"seed_{seed}" / str(number)
                    for number in itertools.count(1)
                )
                folder = next(
                    one for one in attempts if (one / "result.json").exists() or not one.exists()
                )
                command = [
                    sys.executable,
                    "-m",
                    "jaxdp",
                    *arguments,
                    *extra,
                    f"--seed={seed}",
                    f"--out={folder}",
                ]
                name = " ".join(
                    f"{name}={value}" for name, value in (point | {"seed": seed}).items()
                )
                jobs.append(Job(name, command, folder / "result.json"))
            yield point, jobs

    def _figures(self, result: dict[str, Any]) -> dict[str, float]:
        usual = [
            name
            for name, value in result.items()
            if isinstance(value, float) and name not in _NOT_METRICS
        ]
        return {name: _field(result, name) for name in self.metrics or usual}


def _given(
    arguments: list[str], extra: list[str], varied: Mapping[str, Any]
) -> tuple[str, list[tuple[str, Any]]]:
    """Checks a run's flags, before any job waits in a queue to find a typing error."""
    values: flags.FlagValues = parse([*arguments, *extra])
    if "seed" not in values or values["seed"].present or values["out"].present:
        raise InputError(
            "A sweep needs a command that trains, and sets its --seed and --out. "
            "Use --seeds and --out."
        )
    if twice := [name for name in varied if values[name].present > 1]:
        raise InputError(f"--{twice[0]} is both given and varied. Drop one.")
    present = [name for name in sorted(values) if values[name].present and name != "distributed"]
    return arguments[0], [(name, values[name].value) for name in present]


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Remove it, and that run is made again."
        ) from error


def _field(result: Any, path: str) -> float:
    try:
        for part in path.split("."):
            if isinstance(result, dict) or part.lstrip("-").isdecimal():
                result = result[part if isinstance(result, dict) else int(part)]
            else:  # the one entry that has all of these among its values
                (result,) = (
                    entry
                    for entry in result
                    if all(word in entry.values() for word in part.split("+"))
                )
        return float(result)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"--metric={path} is not a number in every result.json. The runs are kept."
        ) from error


def _privacy(result: dict[str, Any]) -> dict[str, Any]:
    if stated := result.get("privacy"):
        row = {"stated_epsilon": round_up(stated["epsilon"]), "stated_delta": stated["delta"]}
        return row | {name: stated[name] for name in ("unit", "neighbouring")}
    return {"claimed_epsilon": result["claimed_epsilon"]} if result.get("claimed_epsilon") else {}
