"""Times the private step under each clipping rule.

python experiments/benchmarks/clip_rules.py --size=cpu
"""

from collections.abc import Iterator

import contenders
import timing
import workloads

from common import experiment
from common.tables import Row

RULES = ("flat", "adaptive", "automatic", "per_layer")
ROUNDS = {"smoke": 1, "cpu": 20, "paper": 60}


def run() -> Iterator[Row]:
    smoke = experiment.is_smoke()
    for name in workloads.NAMES[: 1 if smoke else None]:
        work = workloads.build(name, smoke)
        found = {
            rule: contenders.varied(work, clipping=rule) for rule in RULES[: 2 if smoke else None]
        }
        times = timing.measure(found, ROUNDS[experiment.SIZE.value], 0 if smoke else 0.2)
        yield from (
            {"workload": name} | row for row in timing.against_first(times, "rule", "ratio_to_flat")
        )


def main() -> None:
    experiment.write(
        "clip_rules", list(run()), panels="workload", labels=["rule"], bars="ratio_to_flat"
    )


if __name__ == "__main__":
    experiment.start(main)
