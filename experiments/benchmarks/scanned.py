"""The private step of models that loop, against the plain one: its time, its memory, and compiling
it by depth.

python experiments/benchmarks/scanned.py --size=cpu
"""

from collections.abc import Iterator

import contenders
import jax
import numpy as np
import workloads
from race import race

from common import experiment
from common.tables import Row

ROUNDS = {"smoke": 1, "cpu": 12, "paper": 60}
COMPILED = {
    "smoke": [("scanned_gpt", 2)],
    "cpu": [("scanned_gpt", 3), ("scanned_gpt", 12), ("scanned_gpt", 48), ("lstm", 2)],
}
COMPILED["paper"] = [*COMPILED["cpu"], ("gpt", 3), ("gpt", 12), ("lstm", 8)]
COMPILATIONS = {"smoke": 1, "cpu": 3, "paper": 9}


def steps(name: str) -> list[Row]:
    def gather(work: workloads.Workload) -> dict[str, contenders.Contender]:
        return contenders.plain(work) | {"jaxdp": contenders.ours(work)}

    return race(name, ROUNDS[experiment.SIZE.value], gather, experiment.is_smoke())


def compiling(name: str, layers: int) -> Iterator[Row]:
    """The median time to trace, lower and compile, with nothing cached."""
    work = workloads.build(name, experiment.is_smoke(), layers)
    makers = {
        "plain": contenders.batched,
        "noise alone": contenders.noise_alone,
        "jaxdp": contenders.ours,
    }
    seconds: dict[str, list[float]] = {label: [] for label in makers}
    for _ in range(COMPILATIONS[experiment.SIZE.value]):
        for label, make in makers.items():
            jax.clear_caches()
            seconds[label].append(make(work).compile_seconds or 0)
    for label, times in seconds.items():
        row = {
            "workload": name,
            "layers": layers,
            "step": label,
            "seconds": float(np.median(times)),
        }
        yield row | {"ratio_to_plain": float(np.median(times) / np.median(seconds["plain"]))}


def main() -> None:
    if not experiment.is_smoke():
        rows = [row for name in workloads.SCANNED for row in steps(name)]
        experiment.write(
            "scanned_step", rows, panels="workload", labels=["contender"], bars="ratio_to_plain"
        )
    rows = [row for case in COMPILED[experiment.SIZE.value] for row in compiling(*case)]
    experiment.write(
        "scanned_compile", rows, panels="workload", labels=["layers", "step"], bars="seconds"
    )


if __name__ == "__main__":
    experiment.start(main)
