"""Times a round of 100 clients against a central step on the same examples, and against
pfl-research.

python experiments/benchmarks/federated_round.py --size=cpu
"""

import collections
import functools
import importlib.util
import itertools
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
import timing
from contenders import Contender

import jaxdp
from common import experiment
from common.tables import Row
from jaxdp.federated import Clients, Federation, Simulation
from jaxdp.models import MLP, Model

WIDTHS, COHORT, BATCH_SIZE, LOCAL_STEPS, RATE = [784, 128, 10], 100, 32, 5, 0.1
ROUNDS_A_TURN = 4  # so that pfl's setting up is spread thin
MODEL = Model(MLP(WIDTHS[-1], 1))


def made_up(rows: int, width: int = WIDTHS[0]) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    return random.random((rows, width), np.float32), random.integers(
        WIDTHS[-1], size=rows, dtype=np.int32
    )


def ours(data: Any, count: int, **given: Any) -> Callable[[], Any]:
    """Whole rounds, with the reading of each client's rows."""
    settings = Federation(rounds=10**6, cohort_size=COHORT, batch_size=BATCH_SIZE, **given)
    params = MODEL.init(jax.random.key(0), data[0][:1])
    clients = Clients(data, np.arange(len(data[1])) % count)
    rounds = Simulation(MODEL.loss, params, clients, settings, 0).rounds(optax.sgd(RATE))
    return lambda: jax.block_until_ready(
        collections.deque(itertools.islice(rounds, ROUNDS_A_TURN), 1)[0].params
    )


def central(data: Any, private: bool = False) -> Callable[[], Any]:
    """Steps on a batch that is already on the device."""
    gradient = jax.grad(lambda params, batch: jax.vmap(MODEL.loss, (None, 0))(params, batch).mean())
    optimizer = optax.sgd(RATE)
    if private:
        gradient = jaxdp.per_example_grad(MODEL.loss)
        optimizer = optax.chain(jaxdp.dp_aggregate(1, 1, len(data[1])), optimizer)

    @jax.jit
    def step(state: Any, batch: Any) -> Any:
        updates, optimizer_state = optimizer.update(gradient(state[0], batch), state[1])
        return optax.apply_updates(state[0], updates), optimizer_state

    params = MODEL.init(jax.random.key(0), data[0][:1])
    first, batches = (params, optimizer.init(params)), [jax.device_put(data)] * ROUNDS_A_TURN
    return lambda: jax.block_until_ready(functools.reduce(step, batches, first))


def race(job: str, runs: dict[str, Callable[[], Any]]) -> Iterator[Row]:
    contenders = {name: Contender(run, 0, None) for name, run in runs.items()}
    rounds, seconds_per_turn = (1, 0) if experiment.is_smoke() else (9, 0.5)
    times = timing.measure(contenders, rounds, seconds_per_turn, slow_seconds=10)
    yield from (
        {"job": job} | row
        for row in timing.against_first(times, "contender", "ratio", ROUNDS_A_TURN)
    )


def memory() -> Iterator[Row]:
    """What rounds allocate on the host, beyond the data and its index.

    The compiled chunk is the same for all.
    """
    for count in (1000,) if experiment.is_smoke() else (1000, 10_000, 100_000):
        run = ours(
            made_up(BATCH_SIZE * count, 16), count, protection="none", local_steps=LOCAL_STEPS
        )
        run()
        tracemalloc.start()
        run()
        yield {
            "job": "memory",
            "contender": f"{count:,} clients",
            "peak_mib": tracemalloc.get_traced_memory()[1] / 2**20,
        }
        tracemalloc.stop()


def main() -> None:
    few, many = made_up(COHORT * BATCH_SIZE), made_up(COHORT * BATCH_SIZE * LOCAL_STEPS)
    private: dict[str, Any] = {
        "protection": "central",
        "sampling": "shuffle",
        "noise_multiplier": 1,
    }
    fedsgd = {"central step": central(few), "jaxdp": ours(few, COHORT, protection="none")}
    averaging = functools.partial(ours, many, COHORT, local_steps=LOCAL_STEPS)
    fedavg = {"jaxdp": averaging(protection="none")}
    if not experiment.is_smoke():
        fedsgd["central DP-SGD step"] = central(few, private=True)
        fedsgd["jaxdp, central DP"] = ours(few, COHORT, **private)
        fedavg["jaxdp, central DP"] = averaging(**private)
    if importlib.util.find_spec("pfl"):
        import pfl_contender

        clients = list(zip(*(np.split(column, COHORT) for column in many), strict=True))
        fedavg["pfl-research"] = pfl_contender.rounds(
            WIDTHS, clients, LOCAL_STEPS, RATE, ROUNDS_A_TURN
        )
    rows = [*race("FedSGD", fedsgd), *race("FedAvg", fedavg), *memory()]
    experiment.write("federated_round", rows, panels="job", labels=["contender"], bars="median_ms")


if __name__ == "__main__":
    experiment.start(main)
