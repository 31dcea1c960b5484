"""A model of the user's own trains with its dropout, and predicts without it."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp.models import DropoutKey
from jaxdp.training import Settings, prepare, start

MODELS = """
import flax.linen as nn, jax, jax.numpy as jnp
from flax import nnx

class Flagged(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.75, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(10, use_bias=False)(x)

class Bare(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(10, use_bias=False)(nn.Dropout(0.75)(x.reshape(len(x), -1)))

def flagged(): return Flagged()
def bare(): return Bare()

def graph(rngs):
    layers = nnx.Dropout(0.75, rngs=rngs), nnx.Linear(64, 10, use_bias=False, rngs=rngs)
    return nnx.Sequential(lambda x: x.reshape(len(x), -1), *layers)

def pair():
    def apply(params, x, dropout_key):
        if dropout_key is not None:
            x = 4 * x * jax.random.bernoulli(dropout_key, 0.25, x.shape)
        return x.reshape(len(x), -1) @ params
    return jnp.ones((64, 10)), apply
"""


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.py").write_text(MODELS)


@pytest.mark.parametrize("name", ["flagged", "bare", "graph", "pair"])
def test_a_key_drops_inputs_at_the_models_rate(name):
    model = jaxdp.models.build(f"m.py:{name}", (8, 8), 10)
    image = np.ones((8, 8), np.float32)
    ones = jax.tree.map(np.ones_like, model.init(jax.random.key(0), image[None]))
    keys = jax.random.split(jax.random.key(0), 2000)
    sums = jax.vmap(lambda key: model.logits(ones, image, DropoutKey(key))[0])(keys)
    assert model.has_dropout
    assert (sums.mean(), sums.var()) == pytest.approx((64, 64 * 3), rel=0.1)
    assert model.logits(ones, image)[0] == 64


@pytest.mark.parametrize(("dropout", "share"), [(None, 1 - 0.75**2), (False, 1)])
def test_each_row_of_a_step_has_its_own_mask(dropout, share):
    rows = jaxdp.data.Split(np.ones((8, 8, 8)), np.zeros(8, int))
    test = rows._replace(labels=np.full(8, 9))
    settings = Settings(model="m.py:bare", mechanism="none", batch_size=2, model_dropout=dropout)
    job = prepare(settings, jaxdp.data.Dataset.checked("ones", rows, test), seed=0)
    run = start(job)
    (before,), state = jax.tree.leaves(job.initial), run.step(run.state, *next(run.batches))[0]
    is_moved = (jax.tree.leaves(state[0])[0] != before).any(axis=1)
    assert is_moved.mean() == pytest.approx(share, abs=0.12)
