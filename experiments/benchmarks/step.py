"""Times a private step, and a step with GNQ, against the plain step and against whichever peers are installed.

python experiments/benchmarks/step.py --size=cpu
"""

import dataclasses
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import contenders
import jax
import numpy as np
import workloads
from absl import app, flags
from contenders import Contender
from microbatch_search import best_microbatch_size
from timing import measure
from workloads import Workload

from jaxdp.reports.experiment import Row, save

ROUNDS = {"smoke": 2, "cpu": 12, "paper": 60}
SECONDS_PER_TURN = 0.2
TOLERANCE = 1e-3

SIZE = flags.DEFINE_enum("size", "smoke", list(ROUNDS), "smoke: miniature models; paper: more rounds.")
WORKLOADS = flags.DEFINE_list("workloads", list(workloads.NAMES), "Which workloads to run.")
PEERS = flags.DEFINE_bool("peers", True, "Whether to time the other libraries, which takes most of the run.")
OUT = flags.DEFINE_string("out", "runs/experiments", "The folder for the results.")
flags.register_validator(WORKLOADS, lambda names: set(names) <= set(workloads.NAMES), f"Use {workloads.NAMES}.")


def flatten(tree: Any) -> np.ndarray:
    return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])


def brute_force(work: Workload) -> tuple[Workload, np.ndarray]:
    """Sets the clip norm so that half the examples are clipped, and sums them one by one in float64."""
    gradient = jax.jit(jax.grad(work.loss))
    examples = list(zip(*work.batch, strict=True))
    norms = [np.linalg.norm(flatten(gradient(work.params, example))) for example in examples]
    max_norm = float(np.median(norms))
    parts = (flatten(gradient(work.params, x)) * min(1, max_norm / n) for x, n in zip(examples, norms, strict=True))
    return dataclasses.replace(work, max_norm=max_norm), np.asarray(sum(parts))


def gather(work: Workload, smoke: bool) -> dict[str, Contender]:
    found = contenders.plain(work) | {"jaxdp": contenders.ours(work), "jaxdp, GNQ": contenders.gnq(work)}
    if not PEERS.value:
        return found
    found["optax.contrib"] = contenders.optax_contrib(work)
    if importlib.util.find_spec("jax_privacy"):
        size = None if smoke else best_microbatch_size(work.name, work.batch_size)
        found["jax_privacy"] = contenders.jax_privacy(work, size)
    try:
        from opacus_contender import opacus

        found |= {"Opacus, hooks": opacus(work, ghost=False), "Opacus, ghost": opacus(work, ghost=True)}
    except ImportError as error:
        print(f"Skipping Opacus: {error}")
    return found


def check(name: str, contender: Contender, expected: np.ndarray) -> float | None:
    if contender.clipped_sum is None:
        return None
    error = float(np.linalg.norm(flatten(contender.clipped_sum()) - expected) / np.linalg.norm(expected))
    if not error <= TOLERANCE:
        sys.exit(f"{name}'s clipped sum differs from the brute force by {error:.1e}, so timing it would mean nothing.")
    return error


def run(name: str, size: str) -> list[Row]:
    smoke = size == "smoke"
    with jax.default_matmul_precision("highest"):
        work, expected = brute_force(workloads.build(name, smoke))
    found = gather(work, smoke)
    with jax.default_matmul_precision("highest"):
        errors = {label: check(label, contender, expected) for label, contender in found.items()}
    times = measure(found, ROUNDS[size], 0 if smoke else SECONDS_PER_TURN)
    plain = min((times[label] for label in times if label.startswith("plain")), key=np.median)
    return [
        {
            "workload": name,
            "contender": label,
            "median_ms": 1e3 * float(np.median(times[label])),
            "quartiles_ms": (1e3 * np.percentile(times[label], [25, 75])).tolist(),
            "ratio_to_plain": float(np.median(times[label]) / np.median(plain)),
            "compile_s": contender.compile_seconds,
            "temporary_mib": None if contender.temporary_bytes is None else contender.temporary_bytes / 2**20,
            "clipped_sum_error": errors[label],
            "note": contender.note,
        }
        for label, contender in found.items()
    ]


def speedup(rows: list[Row]) -> float:
    """The fastest peer's time over ours, for one workload's rows."""
    times = {row["contender"]: row["median_ms"] for row in rows}
    return float(min(times[name] for name in times if not name.startswith(("plain", "jaxdp"))) / times["jaxdp"])


def main(_: list[str]) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPU is shared with PyTorch and the search
    version = "_".join(jax.__version__.split(".")[:2])
    stem = Path(OUT.value) / f"step_{'' if PEERS.value else 'no_peers_'}{jax.default_backend()}_jax{version}"
    results, table = {}, ""
    for name in WORKLOADS.value:  # saving as it goes, so that a peer's crash loses one workload
        results[name] = run(name, SIZE.value)
        rows = [row for rows in results.values() for row in rows]
        table = save(stem, rows, panels="workload", labels=["contender"], bars="ratio_to_plain")
    print(table)
    if not PEERS.value:
        return
    speedups = {name: speedup(rows) for name, rows in results.items()}
    speedups["geometric mean"] = float(np.exp(np.mean(np.log(list(speedups.values())))))
    print("Faster than the fastest peer:", ", ".join(f"{name} {ratio:.2f}×" for name, ratio in speedups.items()))


if __name__ == "__main__":
    app.run(main)
