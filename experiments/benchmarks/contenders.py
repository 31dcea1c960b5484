"""The JAX contenders. All differentiate `Workload.loss`, and end in the same SGD update."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from patch_gradients import with_patch_gradients
from workloads import LEARNING_RATE, NOISE_MULTIPLIER, Workload

import jaxdp
from jaxdp import peak_bytes


@dataclasses.dataclass(frozen=True)
class Contender:
    """A prepared step. `run` takes one and waits for it."""

    run: Callable[[], None]
    compile_seconds: float | None
    temporary_bytes: int | None
    # Without noise, in the structure of the flax parameters.
    clipped_sum: Callable[[], Any] | None = None
    note: str | None = None
    # The temporary buffers, with the weights, the state and the batch.
    peak_bytes: int | None = None


def _compile(
    work: Workload, gradient: Callable[..., Any], *transforms: optax.GradientTransformation
) -> Contender:
    optimizer = optax.chain(*transforms, optax.sgd(LEARNING_RATE))

    def step(state: tuple[Any, Any], batch: Any, *shared: Any) -> tuple[Any, Any]:
        params, opt_state = state
        updates, opt_state = optimizer.update(gradient(params, batch, *shared), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    state = jax.tree.map(jnp.copy, (work.params, optimizer.init(work.params)))
    started = time.perf_counter()
    compiled = jax.jit(step, donate_argnums=0).lower(state, work.batch, *work.shared).compile()
    seconds = time.perf_counter() - started

    def run() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, work.batch, *work.shared))

    memory: Any = compiled.memory_analysis()
    return Contender(run, seconds, memory.temp_size_in_bytes, peak_bytes=peak_bytes(compiled))


def _checked(contender: Contender, work: Workload, clipped_sum: Callable[..., Any]) -> Contender:
    return dataclasses.replace(
        contender, clipped_sum=lambda: jax.jit(clipped_sum)(work.params, work.batch, *work.shared)
    )


def plain(work: Workload) -> dict[str, Contender]:
    """Ways to take `jax.grad` of the mean loss. The fastest is the baseline."""

    def vmapped(params: Any, batch: Any, *shared: Any) -> jax.Array:
        return jax.vmap(lambda example: work.loss(params, example, *shared))(batch).mean()

    losses: dict[str, Callable[..., Any]] = {"vmapped": vmapped}
    if "cnn" in work.name:
        losses["patch gradients"] = with_patch_gradients(work.loss)
    others = {f"plain, {name}": _compile(work, jax.grad(loss)) for name, loss in losses.items()}
    return {"plain, batched": batched(work)} | others


def batched(work: Workload) -> Contender:
    return _compile(work, jax.grad(work.loss))


def noise_alone(work: Workload) -> Contender:
    """Not private: the part of the cost that no way of clipping can save."""
    return _compile(work, jax.grad(work.loss), jaxdp.add_gaussian_noise(NOISE_MULTIPLIER))


def ours(work: Workload, with_plan: bool = True) -> Contender:
    """Without a plan, the step has the same noise, lacks the plan's checks, and needs no accounting
    library.
    """
    gradient, clip = jaxdp.per_example_grad(work.loss), jaxdp.clip_and_sum(work.max_norm)
    aggregate = jaxdp.dp_aggregate(work.max_norm, NOISE_MULTIPLIER, work.batch_size)
    step = varied(work) if with_plan else _compile(work, gradient, aggregate)
    return _checked(step, work, lambda *given: clip.update(gradient(*given), optax.EmptyState())[0])


def varied(work: Workload, **options: Any) -> Contender:
    """A plan's step, with its mask and its checks, as `jaxdp train` takes it."""
    sizes: dict[str, Any] = {
        "num_examples": 100 * work.batch_size,
        "batch_size": work.batch_size,
        "steps": 1,
    }
    plan = jaxdp.Plan(noise_multiplier=NOISE_MULTIPLIER, max_norm=work.max_norm, **sizes, **options)
    # It would warn that one batch is timed again and again.
    logging.getLogger("jaxdp").setLevel(logging.ERROR)

    def gradient(params: Any, batch: Any, mask: jax.Array, *shared: Any) -> Any:
        return jaxdp.per_example_grad(work.loss)(params, batch, *shared, mask=mask)

    masked = dataclasses.replace(work, shared=(jnp.ones(work.batch_size, bool), *work.shared))
    return _compile(masked, gradient, plan.aggregate())


def gnq(work: Workload) -> Contender:
    """An ordinary step that also gathers every example's exact GNQ."""
    gradient = functools.partial(jaxdp.per_example_grad(work.loss), ids=jnp.arange(work.batch_size))
    return _compile(
        work, gradient, jaxdp.track_gnq(num_examples=work.batch_size), jaxdp.mean_over_examples()
    )


def blogs(work: Workload, block_sizes: Any) -> Contender:
    return _compile(
        work, jax.grad(work.loss), jaxdp.clip_each_tensor(1.0), jaxdp.block_shuffle(block_sizes)
    )


def optax_contrib(work: Workload) -> Contender:
    gradient = jax.vmap(jax.grad(work.loss), (None, 0))

    def aggregate(noise_multiplier: float) -> optax.GradientTransformation:
        return optax.contrib.differentially_private_aggregate(work.max_norm, noise_multiplier, 0)

    def clipped_sum(params: Any, batch: Any) -> Any:
        mean, _ = aggregate(0).update(gradient(params, batch), aggregate(0).init(params))
        return optax.tree.scale(work.batch_size, mean)

    return _checked(_compile(work, gradient, aggregate(NOISE_MULTIPLIER)), work, clipped_sum)


def jax_privacy(work: Workload, microbatch_size: int | None) -> Contender:
    from jax_privacy import clipped_grad, noise_addition

    gradient = clipped_grad(
        work.loss, l2_clip_norm=work.max_norm, keep_batch_dim=False, microbatch_size=microbatch_size
    )
    noise = noise_addition.gaussian_privatizer(
        stddev=NOISE_MULTIPLIER * work.max_norm, prng_key=jax.random.key(0)
    )
    contender = _compile(work, gradient, noise, optax.scale(1 / work.batch_size))
    return _checked(
        dataclasses.replace(contender, note=f"microbatch_size={microbatch_size}"), work, gradient
    )
