"""The private step against the plain one on large models: timed on a GPU or TPU, and otherwise modelled for an H100.

python experiments/benchmarks/large_step.py --size=cpu
"""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import flags
from large_models import WORKLOADS, Workload

import jaxdp
from jaxdp.cli import experiment
from jaxdp.errors import InputError
from jaxdp.reports.tables import Row

STEPS = "plain", "private", "gnq"
ROUNDS = {"smoke": 1, "cpu": 10, "paper": 50}
NAMES = flags.DEFINE_multi_enum("workload", list(WORKLOADS), list(WORKLOADS), "The models to run.")
KINDS = flags.DEFINE_multi_enum("step", STEPS[1:], STEPS[1:], "The steps to compare with the plain one.")
KERNELS = flags.DEFINE_integer("kernels", 0, "Also print this many of each modelled step's dearest operations.")


def make(work: Workload, kind: str) -> tuple[Any, optax.GradientTransformation]:
    """A jitted `step(state, batch, mask, frozen)` with Adam, and its optimizer."""
    adam, rows = optax.adam(1e-4), work.batch[0].shape[0]
    if kind == "plain":

        def step(state: Any, batch: Any, _: jax.Array, frozen: Any) -> tuple[Any, jax.Array]:
            loss, gradient = jax.value_and_grad(work.batch_loss)(state[0], batch, frozen)
            updates, moments = adam.update(gradient, state[1])
            return (optax.apply_updates(state[0], updates), moments), loss

        return jax.jit(step, donate_argnums=0), adam
    if kind == "gnq":
        optimizer = optax.chain(jaxdp.track_gnq(num_examples=rows), jaxdp.mean_over_examples(), adam)
        return jaxdp.make_step(work.loss, optimizer, ids_of=lambda _: jnp.arange(rows), donate=True), optimizer
    plan = jaxdp.Plan(num_examples=10**6, batch_size=rows, steps=10**3, noise_multiplier=1, max_norm=1, key=0)
    optimizer = optax.chain(plan.aggregate(), adam)
    return jaxdp.make_step(work.loss, optimizer, donate=True), optimizer


def compile_for(device: Any, work: Workload, kind: str) -> tuple[jax.stages.Compiled, Callable[[Any], Any]]:
    """The step, and its optimizer's `init`."""
    step, optimizer = make(work, kind)
    state, place = (work.params, jax.eval_shape(optimizer.init, work.params)), jax.sharding.SingleDeviceSharding(device)
    arguments = state, work.batch, jax.ShapeDtypeStruct(work.batch[0].shape[:1], bool), work.frozen
    placed = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=place), arguments)
    return step.lower(*placed).compile(), optimizer.init


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    sizes: Any = compiled.memory_analysis()
    kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return kept + sizes.temp_size_in_bytes


def modelled_seconds(compiled: jax.stages.Compiled) -> float:
    by_source = collections.defaultdict[str, float](float)
    for kernel in h100.kernels(compiled):
        by_source[f"{kernel.limit:10} {kernel.source[-110:]}"] += kernel.seconds
    for source in sorted(by_source, key=by_source.__getitem__, reverse=True)[: KERNELS.value]:
        print(f"{1e3 * by_source[source]:8.2f} ms  {source}")
    return sum(by_source.values())


def measured_seconds(compiled: jax.stages.Compiled, init: Callable[[Any], Any], work: Workload) -> float:
    """The median on random weights and rows. One step's state fills much of a card, so steps cannot take turns."""
    random = np.random.default_rng(0)

    def fill(like: Any) -> jax.Array:
        if jnp.issubdtype(like.dtype, jnp.integer):
            return jnp.asarray(random.integers(10, size=like.shape), like.dtype)
        return jnp.asarray(0.02 * random.standard_normal(like.shape, np.float32), like.dtype)

    params, batch, frozen = jax.tree.map(fill, (work.params, work.batch, work.frozen))
    state, mask, times = (params, init(params)), jnp.ones(len(batch[0]), bool), []
    for _ in range(1 + ROUNDS[experiment.SIZE.value]):
        started = time.perf_counter()
        state, _ = jax.block_until_ready(compiled(state, batch, mask, frozen))
        times.append(time.perf_counter() - started)
    return float(np.median(times[1:]))


def run(name: str, device: Any, is_modelled: bool) -> Iterator[Row]:
    work, plain = WORKLOADS[name](experiment.is_smoke()), None
    for kind in ("plain", *KINDS.value):
        with h100.tracing() if is_modelled else contextlib.nullcontext():
            compiled, init = compile_for(device, work, kind)
        seconds = modelled_seconds(compiled) if is_modelled else measured_seconds(compiled, init, work)
        plain = plain or (seconds, peak_bytes(compiled))
        print(f"{name}, {kind}: {1e3 * seconds:.1f} ms, {peak_bytes(compiled) / 2**30:.1f} GiB", flush=True)
        yield {
            "device": device.device_kind,
            "time_is": "modelled" if is_modelled else "measured",
            "workload": name,
            "step": kind,
            "ms": 1e3 * seconds,
            "time_ratio": seconds / plain[0],
            "peak_gib": peak_bytes(compiled) / 2**30,
            "memory_ratio": peak_bytes(compiled) / plain[1],
        }


def main() -> None:
    # A smoke run only shows that the script works, which a CPU can do.
    is_modelled = jax.default_backend() == "cpu" and not experiment.is_smoke()
    try:
        device = h100.devices()[0] if is_modelled else jax.devices()[0]
    except (RuntimeError, ValueError) as error:
        raise InputError("With no GPU, this compiles for one. Install jaxdp with its [cuda13] extra.") from error
    rows = [
        row for name in NAMES.value[: 1 if experiment.is_smoke() else None] for row in run(name, device, is_modelled)
    ]
    name = "large_step_modelled" if is_modelled else f"large_step_{jax.default_backend()}"
    experiment.write(name, rows, panels="workload", labels=["step"], bars="time_ratio")


if __name__ == "__main__":
    experiment.start(main)
