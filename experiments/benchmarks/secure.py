"""Times the private step with secure noise, which is the default, and without.

python experiments/benchmarks/secure.py --size=cpu
"""

from collections.abc import Iterator

import contenders
import timing
import workloads

from common import experiment
from common.tables import Row

ROUNDS = {"smoke": 1, "cpu": 12, "paper": 60}


def run() -> Iterator[Row]:
    smoke = experiment.is_smoke()
    for name in workloads.NAMES[: 1 if smoke else None]:
        work = workloads.build(name, smoke)
        found = {
            "secure": contenders.varied(work),
            "nosecure": contenders.varied(work, secure=False),
        }
        times = timing.measure(found, ROUNDS[experiment.SIZE.value], 0 if smoke else 0.2)
        yield from (
            {"workload": name} | row
            for row in timing.against_first(times, "noise", "ratio_to_secure")
        )


def main() -> None:
    experiment.write(
        "secure_step", list(run()), panels="workload", labels=["noise"], bars="ratio_to_secure"
    )


if __name__ == "__main__":
    experiment.start(main)
