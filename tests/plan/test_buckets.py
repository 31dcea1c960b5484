"""Rows that are padded by their own length."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdp
from jaxdp.data.dataset import Dataset, Split
from jaxdp.models.lstm import LSTM
from jaxdp.models.model import Model
from jaxdp.sampling.buckets import edges_for
from jaxdp.tasks.next_token import NEXT_TOKEN
from jaxdp.training.job import prepare
from jaxdp.training.microbatches import lengths_of_rows
from jaxdp.training.settings import Settings
from jaxdp.training.step import MicrobatchStep
from jaxdp.training.trainer import start
from tests.brute_force import flat

RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.integers(0, 57, 200)
VALUES = (
    RANDOM.normal(size=(200, 56, 3)).astype(np.float32)
    * (np.arange(56) < LENGTHS[:, None])[..., None]
)
DATA = VALUES, np.arange(200)


def make_plan(batch_size=40):
    return jaxdp.Plan(
        num_examples=200, batch_size=batch_size, steps=6, noise_multiplier=1, max_norm=1, key=0
    )


def test_the_edges_are_the_least_of_a_fixed_ladder():
    lengths = np.array([0, 16, 17, 33, 49, 65, 97, 129, 193, 200])
    assert edges_for(lengths, 200).tolist() == [16, 16, 32, 48, 64, 96, 128, 192, 200, 200]
    assert edges_for(np.array([1, 5]), 5).tolist() == [5, 5]


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("batch_size", [1, 40])
def test_each_drawn_row_comes_once_whole_and_at_its_own_edge(batch_size, prefetch):
    bucketed = make_plan(batch_size).microbatches(DATA, 7, lengths=LENGTHS, prefetch=prefetch)
    for microbatches, ((_, drawn), mask) in zip(
        bucketed, make_plan(batch_size).batches(DATA), strict=True
    ):
        seen = []
        for (values, ids), kept in microbatches:
            assert len(kept) <= 7
            assert np.all(edges_for(LENGTHS[ids[kept]], 56) == values.shape[1])
            np.testing.assert_array_equal(values[kept], VALUES[ids[kept], : values.shape[1]])
            seen += ids[kept].tolist()
        assert sorted(seen) == sorted(drawn[mask])


def test_buckets_change_no_weight_and_keep_the_guarantee():
    def train(**options):
        plan, params = make_plan(), jnp.ones((3, 2))
        optimizer = optax.chain(plan.aggregate(), optax.sgd(1.0))
        step = MicrobatchStep(
            lambda w, example: jnp.sin(example[0] @ w).sum(), optimizer, plan.accumulate
        )
        state = jaxdp.fit(
            step, (params, optimizer.init(params)), plan.microbatches(DATA, 7, **options)
        )
        return state[0], plan.guarantee(state)

    (bucketed, guarantee), (padded, expected) = train(lengths=LENGTHS), train()
    np.testing.assert_allclose(bucketed, padded, atol=3e-4)  # the noise's grid is 1e-4
    assert guarantee == expected


@pytest.mark.parametrize(
    ("data", "lengths", "message"),
    [
        (DATA, LENGTHS[1:], "for each of the 200 rows"),
        (DATA, LENGTHS + 1, "from 0 to 56"),
        (DATA, LENGTHS / 2, "whole number"),
        ((VALUES, VALUES[:, :5]), LENGTHS, "share its length"),
        (np.arange(200), LENGTHS, "share its length"),
    ],
)
def test_lengths_that_do_not_fit_the_data_are_refused_before_any_draw(data, lengths, message):
    plan = make_plan()
    with pytest.raises(jaxdp.InputError, match=message):
        plan.microbatches(data, 7, lengths=lengths)
    assert plan.steps_left() == 6


def test_whether_the_trainer_buckets_does_not_follow_the_rows():
    tokens = np.ones((8, 32), np.int32)
    for labels, last in (tokens, 32), (np.concatenate([tokens[1:], -tokens[:1]]), 0):
        data = Dataset(Split(tokens, labels), Split(tokens, labels), 9, task=NEXT_TOKEN)
        assert lengths_of_rows(Model(LSTM(9)), data).tolist() == [32] * 7 + [last]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"noise_multiplier": 1}, {"mechanism": "none"}])
def test_the_trainer_buckets_text_and_learns_the_same(settings, monkeypatch):
    tokens = np.random.default_rng(0).integers(9, size=(64, 33)).astype(np.int32)
    split = Split(
        tokens[:, :-1], np.where(np.arange(32) < LENGTHS[:64, None] % 33, tokens[:, 1:], -1)
    )

    def train():
        chosen = Settings(
            model="lstm", epochs=1, batch_size=16, optimizer="sgd", learning_rate=0.1, **settings
        )
        step, state, batches = start(
            prepare(chosen, Dataset(split, split, 9, task=NEXT_TOKEN), seed=0)
        )[:3]
        batches = [list(batch) for batch in batches]
        widths = {array.shape[1] for array in jax.tree.leaves(batches) if array.ndim == 2}
        return flat(jaxdp.fit(step, state, batches)[0]), widths

    bucketed, widths = train()
    monkeypatch.setattr("jaxdp.training.microbatches.lengths_of_rows", lambda *_: None)
    padded, width = train()
    assert (widths, width) == ({16, 32}, {32})
    np.testing.assert_allclose(bucketed, padded, atol=2e-5)
