"""The audited ε of one DP-SGD run, as the adversary weakens.

All know the other examples, and none the batches.

python experiments/audits/adversaries.py --size=cpu
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

import jaxdp
from common import experiment
from common.results import over_seeds
from common.tables import Row
from jaxdp import attacks
from jaxdp.data import load

TRIALS_AND_SEEDS = {"smoke": (500, 1), "cpu": (10_000, 3), "paper": (1_000_000, 5)}
EXAMPLES, BATCH_SIZE, STEPS, LEARNING_RATE, DELTA = 200, 50, 20, 4.0, 1e-5
RATE = BATCH_SIZE / EXAMPLES
ADVERSARIES = (
    "every update, a chosen gradient",
    "every update, natural data",
    "the final model alone",
)


def loss(kernel: jax.Array, example: tuple[jax.Array, jax.Array]) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(example[0] @ kernel, example[1])


def log_ratio(seen: jax.Array, shift: Any, variance: Any) -> jax.Array:
    """Of a normal that the target shifts when it is drawn, against one that it never does."""
    return jnp.logaddexp(jnp.log1p(-RATE), jnp.log(RATE) + shift * (seen - shift / 2) / variance)


def trial(data: Any, noise: float, is_member: ArrayLike, key: jax.Array) -> jax.Array:
    """Each adversary's score for row 0, after one run at a clip norm of 1."""
    noise_key, key = jax.random.split(key)
    aggregate = jaxdp.dp_aggregate(1.0, noise, BATCH_SIZE, key=noise_key)
    kernel = jnp.zeros((data[0].shape[1], 10))
    is_target, target = jnp.arange(EXAMPLES) == 0, jax.tree.map(lambda rows: rows[0], data)

    def step(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        kernel, opt_state = state
        batch_key, spare_key = jax.random.split(key)
        drawn = jax.random.bernoulli(batch_key, RATE, (EXAMPLES,)) & (~is_target | is_member)
        mean, opt_state = aggregate.update(
            jaxdp.per_example_grad(loss)(kernel, data, mask=drawn), opt_state
        )
        # The best gradient to choose falls on a weight that no other example moves.
        spare = drawn[0] + noise * jax.random.normal(spare_key)
        # A natural one is mixed with the rest of the batch, of which only the mean and variance are
        # known.
        own = jax.grad(loss)(kernel, target)
        norms = jaxdp.per_example_grad(loss)(kernel, data).norms()
        way = own / jnp.maximum(norms[0], 1e-12)
        slopes = jax.vmap(
            lambda example: jax.jvp(lambda k: loss(k, example), (kernel,), (way,))[1]
        )(data)
        along = slopes / jnp.maximum(norms, 1)
        seen = BATCH_SIZE * jnp.vdot(mean, way) - RATE * along[1:].sum()
        natural = log_ratio(
            seen, along[0], noise**2 + RATE * (1 - RATE) * jnp.square(along[1:]).sum()
        )
        return (kernel - LEARNING_RATE * mean, opt_state), jnp.array(
            [log_ratio(spare, 1.0, noise**2), natural]
        )

    (kernel, _), ratios = jax.lax.scan(
        step, (kernel, aggregate.init(kernel)), jax.random.split(key, STEPS)
    )
    return jnp.append(ratios.sum(axis=0), -loss(kernel, target))


def run() -> Iterator[Row]:
    trials, seeds = TRIALS_AND_SEEDS[experiment.SIZE.value]
    images, labels = load("digits").train
    for epsilon in (8,) if experiment.is_smoke() else (2, 8):
        settings: dict[str, Any] = {
            "num_examples": EXAMPLES,
            "batch_size": BATCH_SIZE,
            "steps": STEPS,
            "delta": DELTA,
        }
        noise = jaxdp.Plan.calibrate(**settings, epsilon=epsilon, max_norm=1).noise_multiplier

        @jax.jit
        def scores(data: Any, is_member: bool, key: jax.Array, noise: float = noise) -> jax.Array:
            one = functools.partial(trial, data, noise, is_member)
            return jax.lax.map(one, jax.random.split(key, trials), batch_size=50).T

        for seed in range(seeds):
            rows = np.random.default_rng(seed).permutation(len(labels))[:EXAMPLES]
            for target, offset in ("as it is", 0), ("mislabelled", 1):
                data = (
                    images[rows].reshape(EXAMPLES, -1),
                    (labels[rows] + offset * (rows == rows[0])) % 10,
                )
                inside, outside = map(
                    functools.partial(scores, data),
                    (True, False),
                    jax.random.split(jax.random.key(seed)),
                )
                for adversary, members, others in zip(
                    ADVERSARIES, np.array(inside), np.array(outside), strict=True
                ):
                    yield {
                        "epsilon": epsilon,
                        "adversary": adversary,
                        "target": target,
                        "lower_bound": attacks.epsilon_lower_bound(members, others, delta=DELTA),
                        "tpr_at_1%": 100 * np.mean(members > np.quantile(others, 0.99)),
                    }


def main() -> None:
    rows = over_seeds(run(), "epsilon", "adversary", "target")
    experiment.write(
        "audit_adversaries",
        rows,
        panels="epsilon",
        labels=["adversary", "target"],
        bars="lower_bound",
    )


if __name__ == "__main__":
    experiment.start(main)
