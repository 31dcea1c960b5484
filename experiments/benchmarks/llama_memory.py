"""The memory on each of eight devices for a step of a 1.1B Llama.

It is computed by the compiler, and nothing is run.

python experiments/benchmarks/llama_memory.py --size=cpu
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from architectures import CONFIGS, LLAMA_1B, without_weights
from jax.sharding import NamedSharding, PartitionSpec

import jaxdp
from common import experiment
from common.tables import Row
from jaxdp.training import MicrobatchStep

LENGTH = 512
MINIATURE = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
# Mesh, rows a device, remat.
CASES = [("data", 1, False), ("fsdp", 1, False), ("fsdp", 1, True), ("fsdp", 4, True)]


def laid_out(make: Any, *shapes: Any) -> Any:
    """The shapes of what `make` gives, split as the trainer splits them."""
    lowered = jax.jit(lambda *given: jaxdp.shard_parameters(make(*given))).lower(*shapes)
    shaped = functools.partial(
        jax.tree.map, lambda x, at: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=at)
    )
    return shaped(lowered.out_info, lowered.compile().output_shardings)


def run(shape: str, rows: int, remat: bool) -> Iterator[Row]:
    """The trainer's own steps, with Adam, on one microbatch of a larger batch."""
    config = CONFIGS[LLAMA_1B] | (MINIATURE if experiment.is_smoke() else {})
    model, params = without_weights(config, "float32", scan=True, remat=remat)
    plan = jaxdp.Plan(
        num_examples=10_000, batch_size=256, steps=1, noise_multiplier=1, max_norm=0.1, key=0
    )
    adam, mesh = optax.adam(1e-4), jaxdp.make_mesh(shape)
    private, split = optax.chain(plan.aggregate(), adam), NamedSharding(mesh, PartitionSpec(shape))
    tokens = jax.ShapeDtypeStruct((rows * mesh.size, LENGTH), np.int32, sharding=split)
    microbatch: Any = (tokens, tokens), jax.ShapeDtypeStruct(tokens.shape[:1], bool, sharding=split)
    steps = {
        "plain": (MicrobatchStep(model.loss, adam), adam),
        "private": (MicrobatchStep(model.loss, private, plan.accumulate), private),
    }
    for name, (step, optimizer) in steps.items():
        with jax.set_mesh(mesh):
            state = laid_out(lambda params, init=optimizer.init: (params, init(params)), params)
            needed = step.peak_bytes(state, microbatch)
        yield {
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(params)),
            "mesh": f"{shape}={mesh.size}",
            "rows_a_device": rows,
            "remat": remat,
            "step": name,
            "computed_gib_a_device": needed / 2**30,
        }


def main() -> None:
    rows = [row for case in (CASES[2:3] if experiment.is_smoke() else CASES) for row in run(*case)]
    labels = ["rows_a_device", "remat", "step"]
    experiment.write(
        "llama_memory", rows, panels="mesh", labels=labels, bars="computed_gib_a_device"
    )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    experiment.start(main)
