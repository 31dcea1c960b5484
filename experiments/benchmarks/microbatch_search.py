"""Finds jax_privacy's fastest microbatch size.

Some take minutes a step, so trials can be killed.
"""

import math
import multiprocessing
import time
from multiprocessing.connection import Connection

import contenders
import workloads

_COMPILE_SECONDS = 180


def best_microbatch_size(name: str, batch_size: int) -> int | None:
    sizes = [None] + [size for size in (1, 2, 4, 8, 16, 32, 64, 128) if size < batch_size]
    seconds: dict[int | None, float] = {}
    while len(seconds) < len(sizes):
        ours, theirs = multiprocessing.Pipe()
        pending = sizes[len(seconds) :]
        worker = multiprocessing.get_context("spawn").Process(
            target=_try_sizes, args=(theirs, name, pending)
        )
        worker.start()
        theirs.close()
        for size in pending:
            # A trial is four steps, so one that needs longer than this is not the fastest.
            seconds[size] = _await_trial(
                ours, min(120, 2 + 8 * min(seconds.values(), default=math.inf))
            )
            if math.isinf(seconds[size]):
                break
        worker.kill()
        worker.join()
    print(
        f"{name}: jax_privacy's seconds a step, by microbatch size:",
        {k: round(v, 4) for k, v in seconds.items()},
    )
    return min(seconds, key=seconds.__getitem__)


def _await_trial(connection: Connection, limit: float) -> float:
    try:
        if (
            connection.poll(_COMPILE_SECONDS)
            and connection.recv() == "compiled"
            and connection.poll(limit)
        ):
            return float(connection.recv())
    except EOFError:  # the worker died, most likely of memory
        pass
    return math.inf


def _try_sizes(connection: Connection, name: str, sizes: list[int | None]) -> None:
    work = workloads.build(name)
    for size in sizes:
        contender = contenders.jax_privacy(work, size)
        connection.send("compiled")
        times = []
        for _ in range(4):
            started = time.perf_counter()
            contender.run()
            times.append(time.perf_counter() - started)
        connection.send(min(times))
