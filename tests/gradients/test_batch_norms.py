"""Batch norm over a batch of one is an error, whoever wrote it, and no other normalisation is."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdp
from tests.gradients.zoo import normal, score

ADVICE = r"batch norm in training mode.*batch of one.*group norm.*training=False"


def trace(layer, shape):
    """A dense layer and then `layer`, on examples of `shape`."""
    grads = jaxdp.per_example_grad(lambda kernel, x: score(layer(x @ kernel)))
    return jax.eval_shape(grads, normal(shape[-1], shape[-1]), normal(3, *shape))


def by_moments(x, axes):
    """In the order of operations that Keras has."""
    mean = x.mean(axes, keepdims=True)
    variance = jnp.maximum(jnp.square(x).mean(axes, keepdims=True) - jnp.square(mean), 0)
    inverse = jax.lax.rsqrt(variance + 1e-3)
    return x * inverse + -mean * inverse


def by_deviations(x, axes):
    deviations = x - x.mean(axes, keepdims=True)
    return deviations * ((deviations * deviations).mean(axes, keepdims=True) + 1e-3) ** -0.5


def masked(x, axes):
    where = x[..., :1] > -9
    return (x - x.mean(axes, keepdims=True, where=where)) / jnp.sqrt(
        x.var(axes, keepdims=True, where=where) + 1e-3
    )


FORMS = [
    by_moments,
    by_deviations,
    masked,
    lambda x, axes: (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + 1e-3),
    jax.nn.standardize,
]


@pytest.mark.parametrize("form", FORMS)
def test_statistics_over_the_batch_axis_are_refused_and_others_are_not(form):
    for shape, axes in ((1, 4), (0,)), ((1, 5, 5, 4), (0, 1, 2)), ((1, 4, 5, 5), (0, 2, 3)):
        with pytest.raises(jaxdp.InputError, match=ADVICE):
            trace(lambda x, axes=axes: form(x, axes), shape)
    layer = [((1, 4), (1,)), ((1, 4), (0, 1)), ((4,), (0,))]
    instance, group = [((1, 1, 5, 4), (1, 2)), ((5, 5, 4), (0, 1))], [((1, 1, 2, 4), (0, 1, 3))]
    for shape, axes in layer + instance + group:
        trace(lambda x, axes=axes: form(x, axes), shape)


@pytest.mark.parametrize(
    "around",
    [
        lambda layer, x: jax.jit(jax.checkpoint(layer))(x),
        lambda layer, x: jax.lax.scan(lambda h, _: (layer(h), None), x, length=2)[0],
        lambda layer, x: jax.lax.cond(x.sum() > 0, layer, jnp.sin, x),
        lambda layer, x: jax.vmap(layer)(jnp.stack([x, -x])),
    ],
)
def test_it_is_found_inside_calls_and_loops(around):
    with pytest.raises(jaxdp.InputError, match=ADVICE):
        trace(lambda x: around(lambda h: by_moments(h, 0), x), (1, 4))


@pytest.mark.parametrize("shape", [(4,), (1, 4), (5, 5, 4), (1, 5, 5, 4)])
def test_an_nnx_model_that_the_loss_merges_is_refused_unless_frozen(shape):
    parts = nnx.split(nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    with pytest.raises(jaxdp.InputError, match=ADVICE):
        trace(lambda x: nnx.merge(*parts, copy=True)(x), shape)
    trace(lambda x: nnx.merge(*parts, copy=True)(x, use_running_average=True), shape)


def test_a_linen_model_whose_trace_is_cached_is_refused_by_name():
    norm, x = nn.BatchNorm(use_running_average=False, name="stem"), normal(1, 4)
    variables = norm.init(jax.random.key(0), x)
    layer = jax.jit(lambda x: norm.apply(variables, x, mutable=True)[0])
    layer(x)
    with pytest.raises(jaxdp.InputError, match=f"'stem' is {ADVICE}"):
        trace(layer, x.shape)


@pytest.mark.parametrize("shape", [(1, 5, 5, 4), (1, 1, 1, 4), (5, 5, 4), (1, 4)])
def test_the_libraries_other_norms_pass(shape):
    for norm in nn.LayerNorm(), nn.RMSNorm(), nn.InstanceNorm(), nn.GroupNorm(2), nn.GroupNorm(4):
        trace(lambda x, norm=norm: norm.init_with_output(jax.random.key(0), x)[0], shape)
    trace(eqx.nn.LayerNorm(shape), shape)
    trace(eqx.nn.GroupNorm(1, shape[0]), shape)


def test_lengths_standardised_weights_and_reported_statistics_pass():
    def loss(kernels, x):
        def layer(h, kernel):
            return h @ by_moments(kernel, (0, 1))[0], None

        h = jax.lax.scan(layer, x, kernels)[0]
        cosines = (h * x).sum((0, 1)) / jnp.sqrt(
            jnp.square(h).sum((0, 1)) * jnp.square(x).sum((0, 1))
        )
        return cosines.sum(), h.std(0)

    grads = jaxdp.per_example_value_and_grad(loss, has_aux=True)
    assert np.all(jax.jit(grads)(normal(2, 1, 4, 4), normal(3, 1, 5, 4))[1].norms() > 0)


@pytest.mark.parametrize("shape", [(4,), (5, 5, 4)])
def test_keras(shape, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")

    def gradient_of_first_kernel(norm, training=True):
        model = keras.Sequential([keras.Input(shape), keras.layers.Dense(4), norm])
        frozen = [variable.value for variable in model.non_trainable_variables]

        def loss(params, x):
            return score(model.stateless_call(params, frozen, x[None], training=training)[0])

        params = [variable.value for variable in model.trainable_variables]
        return jax.jit(jaxdp.per_example_grad(loss))(params, normal(3, *shape)).leaf_norms()[0]

    with pytest.raises(jaxdp.InputError, match=ADVICE):
        gradient_of_first_kernel(keras.layers.BatchNormalization())
    assert np.all(gradient_of_first_kernel(keras.layers.BatchNormalization(), training=False) > 0)
    others = (
        keras.layers.LayerNormalization(),
        keras.layers.GroupNormalization(1 if len(shape) == 1 else -1),
    )
    for norm in keras.layers.BatchNormalization(trainable=False), *others:
        assert np.all(gradient_of_first_kernel(norm) > 0)
