import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdp
from tests.brute_force import assert_close, clipped_sum, flat, gradient_rows
from tests.gradients.zoo import normal, score

PARAMS, BATCH = {"w": normal(30, 20), "b": normal(20)}, normal(8, 30)
AGGREGATES = {
    "clip_and_sum": lambda: jaxdp.clip_and_sum(8.0),
    "dp_aggregate": lambda: jaxdp.dp_aggregate(8.0, 0.0, 10),
    "mean_over_examples": jaxdp.mean_over_examples,
}


def loss(params, x):
    return score(x @ params["w"] + params["b"])


@functools.cache
def rows():
    return gradient_rows(loss, PARAMS, BATCH)


grads_of = jax.jit(
    lambda batch=BATCH, mask=None: jaxdp.per_example_grad(loss)(PARAMS, batch, mask=mask)
)


def apply(transform, grads, params=PARAMS):
    return jax.jit(transform.update)(grads, transform.init(params), params)[0]


@pytest.mark.parametrize("name", AGGREGATES)
def test_factors_and_plain_pytrees_give_the_formula(name):
    assert np.linalg.norm(rows(), axis=1).min() < 8 < np.linalg.norm(rows(), axis=1).max()
    total = clipped_sum(rows(), 8)
    expected = {
        "clip_and_sum": total,
        "dp_aggregate": total / 10,
        "mean_over_examples": rows().mean(0),
    }[name]
    for grads in grads_of(), jax.vmap(jax.grad(loss), (None, 0))(PARAMS, BATCH):
        assert_close(flat(apply(AGGREGATES[name](), grads)), expected)


@pytest.mark.parametrize("present", [0, 3, 8])
def test_the_private_divisor_ignores_the_realised_size(present):
    grads = grads_of(mask=np.arange(8) < present)
    assert_close(
        flat(apply(AGGREGATES["dp_aggregate"](), grads)), clipped_sum(rows()[:present], 8) / 10
    )
    assert_close(
        flat(apply(jaxdp.mean_over_examples(), grads)), rows()[:present].sum(0) / max(present, 1)
    )


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_nonfinite_example_contributes_nothing(poison):
    plain = jax.vmap(jax.grad(loss), (None, 0))(PARAMS, BATCH)
    plain["b"] = plain["b"].at[0, 0].set(poison)
    for grads in plain, grads_of(BATCH.at[0, 0].set(poison)):
        assert_close(flat(apply(jaxdp.clip_and_sum(8.0), grads)), clipped_sum(rows()[1:], 8))


def test_zero_gradients_give_noise_of_z_times_c_over_the_expected_size():
    noise = apply(
        jaxdp.dp_aggregate(3.0, 2.0, 10, key=0), jnp.zeros((4, 200_000)), jnp.zeros(200_000)
    )
    assert np.std(noise) == pytest.approx(0.6, rel=0.01)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.1),
        optax.lion(0.1),
        optax.adafactor(0.1),
        optax.multi_transform(
            {"on": optax.sgd(0.1), "off": optax.set_to_zero()}, {"w": "on", "b": "off"}
        ),
    ],
)
def test_chains_with_any_optimizer(optimizer):
    total = apply(jaxdp.clip_and_sum(8.0), grads_of())
    chained = apply(optax.chain(jaxdp.clip_and_sum(8.0), optimizer), grads_of())
    assert_close(flat(chained), flat(apply(optimizer, total)))


def test_chains_with_a_users_own_clipping_rule():
    normalise = optax.stateless(lambda grads, _: grads.scale(1 / grads.norms()))
    total = apply(optax.chain(normalise, jaxdp.clip_and_sum(1.0)), grads_of(mask=np.arange(8) < 7))
    assert_close(flat(total), clipped_sum(rows()[:7], 1))


def test_the_valid_multisteps_form_equals_one_batch_with_one_draw_of_noise():
    finish = optax.chain(jaxdp.add_gaussian_noise(16.0, key=5), optax.scale(1 / 8), optax.sgd(1.0))
    optimizer = optax.chain(
        jaxdp.clip_and_sum(8.0), optax.MultiSteps(finish, 4, use_grad_mean=False)
    )
    state, updates = optimizer.init(PARAMS), []
    for piece in np.split(BATCH, 4):
        update, state = jax.jit(optimizer.update)(grads_of(piece), state, PARAMS)
        updates.append(flat(update))
    assert not np.any(updates[:3])
    whole = apply(optax.chain(jaxdp.dp_aggregate(8.0, 2.0, 8, key=5), optax.sgd(1.0)), grads_of())
    assert_close(updates[3], flat(whole))


@pytest.mark.parametrize("name", AGGREGATES)
@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (
            lambda t: optax.MultiSteps(optax.chain(t, optax.sgd(1.0)), 2),
            "MultiSteps around the aggregate",
        ),
        (lambda t: optax.masked(t, {"w": True, "b": False}), "first in the chain"),
        (
            lambda t: optax.multi_transform({0: t, 1: optax.identity()}, {"w": 0, "b": 1}),
            "first in the chain",
        ),
    ],
)
def test_wrapping_an_aggregate_is_an_error(name, wrap, message):
    with pytest.raises(jaxdp.InputError, match=message):
        wrap(AGGREGATES[name]()).init(PARAMS)


@pytest.mark.parametrize(
    "before",
    [
        optax.scale(2.0),
        optax.clip(1.0),
        optax.clip_by_global_norm(1.0),
        optax.sgd(1.0),
        optax.adam(1.0),
    ],
)
def test_leafwise_arithmetic_before_the_aggregate_fails(before):
    with pytest.raises((TypeError, ValueError), match="PerExampleGrads"):
        apply(optax.chain(before, jaxdp.clip_and_sum(1.0)), grads_of())


def test_noise_before_the_sum_and_an_already_summed_gradient_are_errors():
    with pytest.raises(jaxdp.InputError, match="Put clip_and_sum before"):
        apply(jaxdp.add_gaussian_noise(1.0), grads_of())
    with pytest.raises(jaxdp.InputError, match="not per example"):
        apply(jaxdp.clip_and_sum(1.0), jax.grad(loss)(PARAMS, BATCH[0]))


def test_inject_hyperparams_passes_tracers():
    optimizer = optax.inject_hyperparams(jaxdp.dp_aggregate)(
        max_norm=1.0, noise_multiplier=0.0, expected_batch_size=8
    )
    state = optimizer.init(PARAMS)
    state.hyperparams["max_norm"] = jnp.float32(8)
    assert_close(
        flat(jax.jit(optimizer.update)(grads_of(), state, PARAMS)[0]), clipped_sum(rows(), 8) / 8
    )


def test_inject_hyperparams_may_not_round_a_privacy_parameter():
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), PARAMS)
    with pytest.raises(jaxdp.InputError, match=r"hyperparam_dtype=jnp\.float32"):
        optax.inject_hyperparams(jaxdp.dp_aggregate)(1.0, 1.1, 8).init(params)
    state = optax.inject_hyperparams(jaxdp.dp_aggregate, hyperparam_dtype=jnp.float32)(
        1.0, 1.1, 8
    ).init(params)
    assert state.hyperparams["noise_multiplier"] == np.float32(1.1)


@pytest.mark.parametrize(
    "settings",
    [
        (0, 1, 8),
        (-1, 1, 8),
        (np.inf, 1, 8),
        (np.nan, 1, 8),
        (1e-40, 1, 8),
        (1, -1, 8),
        (1, np.nan, 8),
        (1, 1, 0),
    ],
)
def test_settings_out_of_range_are_errors(settings):
    with pytest.raises(jaxdp.InputError, match="Use a"):
        jaxdp.dp_aggregate(*settings)
