import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp.errors import InputError
from jaxdp.models import catalog, layers
from jaxdp.models.classifiers import WideResNet
from jaxdp.models.gpt import GPT
from jaxdp.models.model import Model
from jaxdp.models.pooling import max_pool
from jaxdp.models.registry import MODELS
from jaxdp.tasks.classification import CLASSIFICATION
from jaxdp.tasks.next_token import NEXT_TOKEN
from tests.brute_force import assert_close, flat, gradient_rows, quick_jit, rows_of
from tests.gradients.zoo import normal, random_params, score, tokens


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", [(2, 2, 1), (2, 5, 6, 3)])
@pytest.mark.parametrize("ties", [False, True])
def test_pooling_and_its_gradient_match_reduce_window(stride, shape, ties):
    images = normal(*shape).round() if ties else normal(*shape)
    found = jax.jit(jax.value_and_grad(lambda x: score(max_pool(x, stride))))(images)
    expected = jax.jit(
        jax.value_and_grad(lambda x: score(nn.max_pool(x, (2, 2), (stride, stride))))
    )(images)
    assert_close(flat(found), flat(expected), 1e-6)


@pytest.mark.parametrize(
    ("name", "shape", "count"), [("cnn", (28, 28), 26_010), ("deep_cnn", (32, 32, 3), 550_570)]
)
def test_the_cnns_have_the_published_sizes(name, shape, count):
    params = jax.eval_shape(
        catalog.build(name, shape, 10).init, jax.random.key(0), jnp.zeros(shape)
    )
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


def test_standardised_weights_have_no_scale_or_offset():
    model, images = (
        catalog.Model(WideResNet(3, widths=(4,), blocks_per_stage=1)),
        normal(2, 4, 4, 2),
    )
    params, logits = random_params(model.init, images), jax.jit(model.logits)
    moved = jax.tree.map(lambda leaf: 3 * leaf + 1 if leaf.ndim == 4 else leaf, params)
    assert_close(logits(moved, images), logits(params, images))


@pytest.mark.slow
# A larger resnet.
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("wide_resnet", "gan")])
def test_an_examples_logits_do_not_depend_on_its_batch(name):
    is_text = MODELS[name].takes == "tokens"
    inputs = tokens(5, 3, 6) if is_text else normal(3, 16, 16)
    model = catalog.build(name, inputs.shape[1:], 5, NEXT_TOKEN if is_text else CLASSIFICATION)
    params, logits = (
        random_params(model.init, inputs),
        jax.jit(lambda *given: model.logits(*given, *model.frozen)),
    )
    assert_close(logits(params, inputs)[1], logits(params, inputs[1]))


def test_the_gpt_is_causal_so_padding_contributes_nothing():
    model, inputs = catalog.Model(GPT(7, 6, width=8, layers=1)), tokens(7, 6)
    params, gradient = random_params(model.init, inputs), jax.jit(jax.grad(model.loss))
    labels = jnp.array([1, 2, 3, -1, -1, -1])
    assert_close(
        flat(gradient(params, (inputs, labels))), flat(gradient(params, (inputs[:3], labels[:3])))
    )
    assert not np.any(flat(gradient(params, (inputs, jnp.full(6, -1)))))


@pytest.mark.parametrize(
    ("name", "shape", "is_text", "message"),
    [
        ("cnn", (15, 28), False, "at least 16×16"),
        ("resnet", (9,), False, "needs images"),
        ("gpt", (9,), False, "tokens"),
        ("mlp", (9,), True, "model=gpt"),
        ("vgg", (9,), False, "one of"),
    ],
)
def test_a_model_that_does_not_fit_the_data_is_an_error(name, shape, is_text, message):
    with pytest.raises(InputError, match=message):
        catalog.build(name, shape, 3, NEXT_TOKEN if is_text else CLASSIFICATION)


@pytest.mark.parametrize("length", [12, 13])  # which has no equal slices but single tokens
def test_remat_takes_many_logits_in_slices_and_changes_no_gradient(length, monkeypatch):
    monkeypatch.setattr(layers, "_SLICE", 50)
    whole, sliced = (
        Model(GPT(50, length, width=8, layers=1, heads=2, remat=remat)) for remat in (False, True)
    )
    tokens = np.random.default_rng(0).integers(50, size=(2, 3, length))
    batch, params = (
        (tokens[0], np.where(tokens[1] < 10, -1, tokens[1])),
        whole.init(jax.random.key(0), tokens[0]),
    )
    grads = quick_jit(lambda: jaxdp.per_example_grad(sliced.loss)(params, batch).materialize())()
    assert_close(rows_of(grads), gradient_rows(whole.loss, params, batch))
    assert f"f32[{length},50]" not in str(
        jax.make_jaxpr(sliced.loss)(params, (batch[0][0], batch[1][0]))
    )
    assert all(
        row.route != "dense"
        for row in jaxdp.explain(sliced.loss, params, batch).rows
        if "tokens" in row.leaf
    )
