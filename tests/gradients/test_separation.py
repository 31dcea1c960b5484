"""Kernels whose rule for vmap sums a shared operand's gradient over the batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.interpreters import mlir

import jaxdp
from jaxdp.gradients.separation import call_separated
from tests.brute_force import assert_close, flat, rows_of
from tests.gradients.zoo import normal, score


@jax.custom_batching.custom_vmap
def gain_gradient(x, cotangent):
    return x * cotangent


@gain_gradient.def_vmap
def _(size, batched, x, cotangent):
    return (x * cotangent).sum(0), False


@jax.custom_vjp
def scaled(gain, x):
    return gain * x


scaled.defvjp(
    lambda gain, x: (gain * x, (gain, x)),
    lambda saved, g: (gain_gradient(saved[1], g), saved[0] * g),
)

PLACES = {
    "alone": lambda layer, gain, x: layer(gain, x),
    "jit and remat": lambda layer, gain, x: jax.jit(jax.checkpoint(layer))(gain, x),
    "beside another use": lambda layer, gain, x: layer(gain, x) + gain * x**2,
    "scan": lambda layer, gain, x: jax.lax.scan(
        lambda h, g: (layer(g, h), None), x, jnp.stack([gain, gain**2])
    )[0],
    "cond": lambda layer, gain, x: jax.lax.cond(gain[0] < 9, layer, jnp.add, gain, x),
}


def one_at_a_time(loss, params, batch):
    return rows_of(
        jax.jit(lambda batch: jax.lax.map(functools.partial(jax.grad(loss), params), batch))(batch)
    )


def together(loss, params, batch):
    return rows_of(
        jax.jit(lambda batch: jaxdp.per_example_grad(loss)(params, batch).materialize())(batch)
    )


@pytest.mark.parametrize("place", PLACES)
def test_each_example_gets_its_own_gradient(place):
    def loss(layer, gain, x):
        return jnp.sin(PLACES[place](layer, gain, x)).sum()

    gain, batch = normal(3), normal(4, 3, seed=1)
    expected, mixing = (
        one_at_a_time(functools.partial(loss, jnp.multiply), gain, batch),
        functools.partial(loss, scaled),
    )
    assert np.abs(jax.vmap(jax.grad(mixing), (None, 0))(gain, batch) - expected).max() > 0.1
    assert_close(together(mixing, gain, batch), expected)
    assert_close(jax.vmap(lambda x: call_separated(jax.grad(mixing), gain, x))(batch), expected)


def test_a_kernel_whose_rule_refuses_the_batch_takes_an_example_at_a_time():
    refusing = jax.custom_batching.custom_vmap(jnp.tanh)
    refusing.def_vmap(lambda size, _, x: (x.reshape(size, 7), True))
    weights, batch = normal(3), normal(4, 3, seed=1)
    expected = one_at_a_time(lambda w, x: score(w * jnp.tanh(x)), weights, batch)
    with pytest.raises(TypeError, match="cannot reshape"):
        jax.vmap(refusing)(batch)
    assert_close(together(lambda w, x: score(w * refusing(x)), weights, batch), expected)


def test_an_outer_vmap_keeps_its_clients_apart_too():
    gain, clients = normal(3), normal(2, 4, 3, seed=1)
    grads = jaxdp.per_example_grad(lambda gain, x: scaled(gain, x).sum())
    assert_close(jax.vmap(lambda batch: grads(gain, batch).materialize())(clients), clients)


@pytest.fixture
def cudnn(monkeypatch):
    """JAX's own primitives and batching rules for cuDNN's attention, with plain attention as their
    CPU kernel.
    """
    fused = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")

    def attend(query, key, value, bias, scale):
        return jax.nn.dot_product_attention(
            *map(jnp.float32, (query, key, value, bias)), scale=scale
        ).astype(query.dtype)

    def forward(query, key, value, bias, *_, scale, **__):
        batch, length, heads, _ = query.shape
        return attend(query, key, value, bias, scale), jnp.zeros(
            (batch, heads, length), jnp.float32
        )

    def backward(*operands, scale, **_):
        return jax.vjp(functools.partial(attend, scale=scale), *operands[:4])[1](operands[-1])

    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91200)
    mlir.register_lowering(
        fused._dot_product_attention_fwd_p_wrapper, mlir.lower_fun(forward), "cpu"
    )
    mlir.register_lowering(
        fused._dot_product_attention_bwd_p_wrapper, mlir.lower_fun(backward), "cpu"
    )


def attention_loss(params, x, implementation="cudnn"):
    dtype = jnp.float16 if implementation == "cudnn" else jnp.float32
    query = (x @ params["kernel"])[None].astype(dtype)
    bias = params.get("bias", jnp.tri(4)[None, None].repeat(2, 1)).astype(dtype)
    mixed = jax.nn.dot_product_attention(query, query, query, bias, implementation=implementation)
    return jnp.sin(mixed.astype(jnp.float32)).sum()


def test_cudnn_attention_with_a_learned_bias_keeps_the_bound(cudnn):
    params, batch = (
        {"kernel": normal(8, 8) / 4, "bias": normal(1, 2, 4, 4)},
        normal(32, 4, 2, 8, seed=1),
    )
    expected = one_at_a_time(functools.partial(attention_loss, implementation="xla"), params, batch)
    assert_close(together(attention_loss, params, batch)[:, :32], expected[:, :32], 1e-2)

    @jax.jit
    def total(batch, mask):
        grads = jaxdp.per_example_grad(attention_loss)(params, batch, mask=mask)
        return jaxdp.clip_and_sum(1.0).update(grads, optax.EmptyState())[0]

    without, present = flat(total(batch.at[0].set(0), np.arange(32) > 0)), np.ones(32, bool)
    assert 0.99 < np.linalg.norm(flat(total(batch.at[0].multiply(3), present)) - without) <= 1


def test_a_constant_bias_costs_no_loop_over_the_examples(cudnn):
    def count_loops(params):
        losses = jax.jit(
            lambda batch: jaxdp.per_example_grad(attention_loss)(params, batch).norms()
        )
        return losses.lower(normal(32, 4, 2, 8)).as_text().count("stablehlo.while")

    kernel = {"kernel": normal(8, 8)}
    assert count_loops(kernel) == count_loops(kernel | {"bias": normal(1, 2, 4, 4)}) - 1
