import jax
import jax.numpy as jnp
import optax
import pytest

import jaxdp
from experiments.audits.planted import NOISE, dp_sgd

CLAIM = {"epsilon": 1.0, "delta": 1e-5, "params": jnp.zeros(32), "seed": 0}


@pytest.mark.parametrize(
    ("bug", "found_by"),
    [
        ("no clipping", "a very large canary"),
        ("clipping after the sum", "a canary opposed to the rest"),
        ("noise over the batch size", "a canary at the clip norm"),
        ("reused key", "the difference of two steps"),
        ("realised size", "one row against two"),
    ],
)
def test_a_planted_bug_is_refuted(bug, found_by):
    verdict = jaxdp.audit(dp_sgd(bug), trials=100_000 if "after" in bug else 5000, **CLAIM)
    assert verdict.refuted
    assert "REFUTED" in str(verdict)
    assert {test: bound for test, _, bound in verdict.findings}[found_by] > 1


@pytest.mark.parametrize(
    ("mechanism", "options"),
    [
        (dp_sgd(None), {}),
        pytest.param(
            optax.chain(
                jaxdp.dp_aggregate(1.0, NOISE, 16, key=0),
                jaxdp.block_shuffle(256),
                optax.sgd(0.1, 0.9),
            ),
            {"params": None},
            marks=pytest.mark.slow,
        ),
        (
            optax.contrib.differentially_private_aggregate(1.0, NOISE, 0),
            {"neighbouring": "zero_out"},
        ),
        (jaxdp.dp_aggregate(1.0, 3.3, 16), {"steps": 2, "sampling_rate": 0.5}),
        pytest.param(jaxdp.dp_aggregate(1.0, NOISE, 16, secure=False), {}, marks=pytest.mark.slow),
    ],
    ids=["by hand", "a chain with a seed", "a public batch size", "subsampled", "for simulations"],
)
def test_a_true_claim_survives(mechanism, options):
    assert jaxdp.epsilon(noise_multiplier=3.3, sampling_rate=0.5, steps=2, delta=1e-5) < 1
    verdict = jaxdp.audit(mechanism, trials=30_000, **CLAIM | options)
    assert 0.1 < verdict.epsilon_lower_bound < 1
    assert not verdict.refuted


def test_clipping_each_leaf_apart_is_refuted():
    def update(rows, params):
        return jax.tree.map(lambda leaf: jnp.clip(leaf, -1, 1).sum(axis=0), rows)

    mechanism = optax.chain(optax.stateless(update), jaxdp.add_gaussian_noise(NOISE))
    assert jaxdp.audit(mechanism, trials=5000, **CLAIM | {"params": [jnp.zeros(1)] * 25}).refuted


@pytest.mark.slow
@pytest.mark.parametrize("looks_for", ["noise that tensors share", "a tensor without noise"])
def test_a_fault_between_tensors_is_refuted(looks_for):
    def update(sums, key, params):
        key, *keys = jax.random.split(key, 4)
        keys = dict(zip(sums, keys[:1] * 3 if "share" in looks_for else keys, strict=True))
        noised = {
            name: total + NOISE * jax.random.normal(keys[name], total.shape)
            for name, total in sums.items()
        }
        return noised if "share" in looks_for else noised | {"small": sums["small"]}, key

    noise = optax.GradientTransformation(lambda _: jax.random.key(0), update)
    verdict = jaxdp.audit(
        optax.chain(jaxdp.clip_and_sum(1.0), noise), trials=1000, **CLAIM | {"params": None}
    )
    assert (
        max(verdict.findings, key=lambda finding: finding.epsilon_lower_bound).looks_for
        == looks_for
    )
    assert verdict.refuted


def test_a_claim_past_the_trials_reach_is_called_untested():
    verdict = jaxdp.audit(dp_sgd("no clipping"), trials=1000, **CLAIM | {"epsilon": 8})
    assert verdict.epsilon_lower_bound == verdict.reach < 8
    assert "is not tested" in str(verdict)


def test_a_transform_that_does_not_reduce_the_batch_is_refused():
    with pytest.raises(jaxdp.InputError, match="mean_over_examples"):
        jaxdp.audit(jaxdp.block_shuffle(4), trials=20, **CLAIM)
