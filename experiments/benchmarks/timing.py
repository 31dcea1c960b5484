"""Times contenders in turns, so that the machine's drift hits all alike."""

import time

import numpy as np
from contenders import Contender


def measure(
    found: dict[str, Contender], rounds: int, seconds_per_turn: float, slow_seconds: float = 0.75, warm_up: bool = True
) -> dict[str, np.ndarray]:
    """Each contender's median in each round. One slower than `slow_seconds` is far from the lead, and gets three."""
    medians: dict[str, list[float]] = {name: [] for name in found}
    random = np.random.default_rng(0)
    for _ in range(rounds):
        for name in random.permutation(list(found)):
            if len(medians[name]) >= 3 and min(medians[name]) > slow_seconds:
                continue
            if warm_up or not medians[name]:
                found[name].run()  # warms the caches, and lets the last contender's threads go idle
            times: list[float] = []
            while sum(times) <= seconds_per_turn:
                started = time.perf_counter()
                found[name].run()
                times.append(time.perf_counter() - started)
            medians[name].append(float(np.median(times)))
    return {name: np.array(times) for name, times in medians.items()}
