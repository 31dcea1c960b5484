"""Times a private step, and a step with GNQ, against the plain step and against whichever peers are
installed.

python experiments/benchmarks/step.py --size=cpu
"""

import importlib.util
import os
from pathlib import Path

import contenders
import jax
import numpy as np
import workloads
from absl import flags
from contenders import Contender
from microbatch_search import best_microbatch_size
from race import race
from workloads import Workload

from common import experiment
from common.results import save
from common.tables import Row

ROUNDS = {"smoke": 2, "cpu": 24, "paper": 60}

WORKLOADS = flags.DEFINE_list("workloads", list(workloads.NAMES), "Which workloads to run.")
PEERS = flags.DEFINE_bool(
    "peers", True, "Whether to time the other libraries, which takes most of the run."
)
flags.register_validator(
    WORKLOADS, lambda names: set(names) <= set(workloads.NAMES), f"Use {workloads.NAMES}."
)


def gather(work: Workload) -> dict[str, Contender]:
    found = contenders.plain(work) | {
        "jaxdp": contenders.ours(work),
        "jaxdp, GNQ": contenders.gnq(work),
    }
    if not PEERS.value:
        return found
    found["optax.contrib"] = contenders.optax_contrib(work)
    if importlib.util.find_spec("jax_privacy"):
        size = (
            None
            if experiment.SIZE.value == "smoke"
            else best_microbatch_size(work.name, work.batch_size)
        )
        found["jax_privacy"] = contenders.jax_privacy(work, size)
    try:
        from opacus_contender import opacus

        found |= {
            "Opacus, hooks": opacus(work, ghost=False),
            "Opacus, ghost": opacus(work, ghost=True),
        }
    except ImportError as error:
        print(f"Skipping Opacus: {error}")
    return found


def speedup(rows: list[Row]) -> float:
    """The fastest peer's time over ours, for one workload's rows."""
    times = {row["contender"]: row["median_ms"] for row in rows}
    return float(
        min(times[name] for name in times if not name.startswith(("plain", "jaxdp")))
        / times["jaxdp"]
    )


def main() -> None:
    # The GPU is shared with PyTorch and the search.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    version = "_".join(jax.__version__.split(".")[:2])
    stem = (
        Path(experiment.OUT.value)
        / f"step_{'' if PEERS.value else 'no_peers_'}{jax.default_backend()}_jax{version}"
    )
    results, table = {}, ""
    for name in WORKLOADS.value:  # saving as it goes, so that a peer's crash loses one workload
        results[name] = race(
            name, ROUNDS[experiment.SIZE.value], gather, experiment.SIZE.value == "smoke"
        )
        rows = [row for rows in results.values() for row in rows]
        table = save(stem, rows, panels="workload", labels=["contender"], bars="ratio_to_plain")
    print(table)
    if not PEERS.value:
        return
    speedups = {name: speedup(rows) for name, rows in results.items()}
    speedups["geometric mean"] = float(np.exp(np.mean(np.log(list(speedups.values())))))
    print(
        "Faster than the fastest peer:",
        ", ".join(f"{name} {ratio:.2f}×" for name, ratio in speedups.items()),
    )


if __name__ == "__main__":
    experiment.start(main)
