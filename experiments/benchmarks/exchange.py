"""The bytes that a data-parallel step exchanges, read from the program compiled for eight simulated
devices.

python experiments/benchmarks/exchange.py --size=cpu
"""

from collections.abc import Iterator
from typing import Any

import jax
import optax
import workloads
from jax.sharding import NamedSharding, PartitionSpec
from traffic import exchanges

import jaxdp
from common import experiment
from common.tables import Row


def run(name: str) -> Iterator[Row]:
    work = workloads.build(name, experiment.is_smoke())
    aggregate = jaxdp.dp_aggregate(work.max_norm, workloads.NOISE_MULTIPLIER, work.batch_size)
    mesh = jaxdp.make_mesh(f"data={min(jax.device_count(), work.batch_size)}")
    batch = jax.device_put(work.batch, NamedSharding(mesh, PartitionSpec("data")))

    def plain(params: Any, batch: Any, _: Any) -> Any:
        return jax.grad(work.loss)(params, batch)

    def private(params: Any, batch: Any, state: Any) -> Any:
        return aggregate.update(jaxdp.per_example_grad(work.loss)(params, batch), state)

    for step in plain, private:
        found = exchanges(
            jax.jit(step).lower(work.params, batch, aggregate.init(work.params)).compile()
        )
        yield {
            "workload": name,
            "step": step.__name__,
            "devices": mesh.size,
            "parameter_bytes": 4 * optax.tree.size(work.params),
            "exchanged_bytes": sum(one.num_bytes for one in found),
            "collectives": sorted({one.kind for one in found}),
        }


def main() -> None:
    names = ("mlp",) if experiment.is_smoke() else (*workloads.NAMES, "scanned_gpt", "lstm")
    rows = [row for name in names for row in run(name)]
    experiment.write("exchange", rows, panels="workload", labels=["step"], bars="exchanged_bytes")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    experiment.start(main)
