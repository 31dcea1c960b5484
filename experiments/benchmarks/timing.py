"""Times contenders in turns, so that the machine's drift hits all alike."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from contenders import Contender


def measure(
    found: dict[str, Contender],
    rounds: int,
    seconds_per_turn: float,
    slow_seconds: float = 0.75,
    warm_up: bool = True,
) -> dict[str, np.ndarray]:
    """Each contender's median in each round.

    One slower than `slow_seconds` is far from the lead, and gets three.
    """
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


def against_first(
    times: dict[str, np.ndarray], column: str, ratio: str, per: int = 1
) -> Iterator[dict[str, Any]]:
    """A row for each of `measure`'s contenders, in milliseconds for each of `per` steps."""
    first = np.median(next(iter(times.values())))
    for name, seconds in times.items():
        low, middle, high = 1e3 * np.quantile(seconds, [0.25, 0.5, 0.75]) / per
        yield {
            column: name,
            "median_ms": middle,
            "quartiles_ms": [low, high],
            ratio: float(np.median(seconds) / first),
        }
