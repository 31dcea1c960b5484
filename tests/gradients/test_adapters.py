import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdp
from tests.gradients.zoo import normal, score

BATCH = normal(4, 5, 3)


class Normed(nn.Module):
    training: bool

    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(name="stem_norm")(nn.Dense(2)(x), use_running_average=not self.training)


def linen_grads(training):
    variables = Normed(training).init(jax.random.key(0), BATCH[0])

    def loss(params, x):
        return score(
            Normed(training).apply(variables | {"params": params}, x, mutable=["batch_stats"])[0]
        )

    return jaxdp.per_example_grad(loss)(variables["params"], BATCH)


def nnx_grads(model):
    loss, params, frozen = jaxdp.split_nnx(model, lambda model, x: score(model(x)))
    return jaxdp.per_example_grad(loss)(params, BATCH, frozen)


def test_linen_batch_norm_is_refused_unless_frozen():
    with pytest.raises(jaxdp.InputError, match=r"'stem_norm' updates batch statistics.*group norm"):
        linen_grads(training=True)
    assert np.all(linen_grads(training=False).norms() > 0)


def test_nnx_batch_norm_is_refused_unless_frozen():
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
    with pytest.raises(jaxdp.InputError, match=r"'layers/1' updates batch statistics.*group norm"):
        nnx_grads(model)
    with pytest.raises(jaxdp.InputError, match="'layers/1' updates batch statistics"):
        jaxdp.per_example_grad(lambda model, x: score(model(x)))(model, BATCH)
    model.eval()
    assert np.all(nnx_grads(model).norms() > 0)


def test_equinox_batch_norm_is_refused():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(5, axis_name="batch", mode="batch")
    with pytest.raises(jaxdp.InputError, match=r"BatchNorm.*'batch'.*group norm"):
        jaxdp.per_example_grad(lambda norm, x: jnp.sum(norm(x, state)[0]))(norm, BATCH)


def test_nnx_dropout_with_one_mask_for_all_examples_is_refused():
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    with pytest.raises(jaxdp.InputError, match="Put a key in each example"):
        nnx_grads(model)
