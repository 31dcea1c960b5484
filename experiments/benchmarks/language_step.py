"""Times a language model's private step and its DP-BloGS step against the plain one, by size and
against Opacus.

python experiments/benchmarks/language_step.py --size=cpu
"""

import dataclasses
import importlib.util
import time
from collections.abc import Iterator
from typing import Any

import contenders
import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from whole_models import ModelWorkload, timed

import jaxdp
from common import experiment
from common.tables import Row
from jaxdp.models import GPT, Model

PRETRAINED, BATCH_SIZE, LENGTH = "distilbert/distilgpt2", 8, 128
# Width and layers.
SHAPES = {"smoke": [(256, 1)], "cpu": [(256, 2), (512, 4)], "paper": [(768, 12), (1600, 48)]}
ROUNDS = {"smoke": 2, "cpu": 7, "paper": 30}
BLOGS: dict[str, Any] = {"claimed_epsilon": 8, "max_norm": 1.0, "steps": 100, "delta": 1e-5}

PEERS = flags.DEFINE_bool("peers", True, "Whether to time Opacus, if it is installed.")


def run(name: str, model: Any, rank: int | None = None, peers: bool = False) -> Iterator[Row]:
    tokens = jnp.asarray(
        np.random.default_rng(0).integers(model.module.vocabulary, size=(BATCH_SIZE, LENGTH + 1))
    )
    params, batch = model.init(jax.random.key(0), tokens[:1, 1:]), (tokens[:, :-1], tokens[:, 1:])
    work = ModelWorkload(name, model.module, params, batch, shared=model.frozen, whole=model)
    started = time.perf_counter()
    sizes = jaxdp.blogs_block_sizes(params, **BLOGS)
    note = f"block sizes found in {time.perf_counter() - started:.2f} s"
    found = contenders.plain(work) | {"jaxdp": contenders.ours(work)}
    found["jaxdp, DP-BloGS"] = dataclasses.replace(contenders.blogs(work, sizes), note=note)
    if (
        peers
        and jax.default_backend() == "cpu"
        and all(map(importlib.util.find_spec, ("opacus", "peft")))
    ):
        from opacus_language import opacus

        found |= {
            f"Opacus, {mode}": opacus(PRETRAINED, work, rank, mode == "ghost")
            for mode in ("hooks", "ghost")
        }
    return timed(work, found, ROUNDS[experiment.SIZE.value])


def main() -> None:
    rows: list[Row] = []
    for width, layers in SHAPES[experiment.SIZE.value]:
        rows += run(
            f"GPT {layers}×{width}",
            Model(GPT(64 if experiment.is_smoke() else 8192, LENGTH, width, layers)),
        )
    for rank in () if experiment.is_smoke() else (None, 8):
        model = jaxdp.load_language_model(PRETRAINED, lora_rank=rank)
        rows += run("distilgpt2, LoRA" if rank else "distilgpt2", model, rank, PEERS.value)
    experiment.write(
        "language_step", rows, panels="workload", labels=["contender"], bars="ratio_to_plain"
    )


if __name__ == "__main__":
    experiment.start(main)
