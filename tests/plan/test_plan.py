import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdp
from jaxdp.training.step import MicrobatchStep
from tests.brute_force import assert_close, clipped_sum

DATA = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
PARAMS = jnp.zeros(3)


def loss(params, x):
    return params @ x  # so an example's gradient is the example


grads_of = jax.jit(lambda batch, mask: jaxdp.per_example_grad(loss)(PARAMS, batch, mask=mask))


def make_plan(**changes):
    settings = {
        "num_examples": 100,
        "batch_size": 10,
        "noise_multiplier": 1.0,
        "max_norm": 1.0,
        "steps": 5,
    }
    return jaxdp.Plan(**settings | changes)


def run(plan, data=DATA, steps=None):
    aggregate = plan.aggregate()
    state, update, updates = aggregate.init(PARAMS), jax.jit(aggregate.update), []
    for batch, mask in itertools.islice(plan.batches(data), steps):
        mean, state = update(grads_of(batch, mask), state)
        updates.append(mean)
    return np.array(updates), state


class Records:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        assert type(index) is int
        return {"x": DATA[index], "index": index + 1}


def test_the_steps_run_are_the_steps_accounted():
    plan = jaxdp.Plan.calibrate(
        num_examples=100, batch_size=30, epochs=2.5, epsilon=3.0, max_norm=1.0
    )
    updates, state = run(plan)
    guarantee = plan.guarantee(state)
    assert len(updates) == guarantee.steps == 8
    assert 2.99 < guarantee.epsilon <= 3
    assert guarantee.epsilon == jaxdp.epsilon(
        noise_multiplier=plan.noise_multiplier, sampling_rate=0.3, steps=8, delta=1e-5
    )
    assert str(guarantee).startswith(
        "(3, 1e-05)-differential privacy for adding or removing one example: 8 steps"
    )


def test_the_update_is_the_clipped_sum_plus_the_accounted_noise():
    settings = {"noise_multiplier": 0.5, "max_norm": 1.5, "steps": 600, "key": 0}
    updates, _ = run(make_plan(**settings))
    sums = np.array(
        [clipped_sum(batch[mask], 1.5) for batch, mask in make_plan(**settings).batches(DATA)]
    )
    assert np.std(updates * 10 - sums) == pytest.approx(0.75, rel=0.06)


def test_empty_batches_get_noise_and_count():
    settings = {"num_examples": 10, "batch_size": 0.1, "steps": 50, "key": 0}
    plan = make_plan(**settings)
    updates, state = run(plan, DATA[:10])
    assert sum(not mask.any() for _, mask in make_plan(**settings).batches(DATA[:10])) > 35
    assert np.all(np.isfinite(updates) & (updates != 0))
    assert (plan.guarantee(state).steps, plan.guarantee(state).sampling_rate) == (50, 0.01)


@pytest.mark.parametrize(
    ("sampling", "relation"), [("fixed", "replace_one"), ("shuffle", "zero_out")]
)
def test_other_samplers_are_never_accounted_as_poisson(sampling, relation):
    plan = make_plan(sampling=sampling)
    guarantee = plan.guarantee(run(plan)[1])
    assert (guarantee.sampling, guarantee.neighbouring) == (sampling, relation)
    assert guarantee.epsilon > 1.5 * make_plan().guarantee_after(5).epsilon


def test_accumulated_batches_are_accounted_at_the_whole_batchs_rate():
    plan = make_plan(num_examples=1000, batch_size=80, steps=100)
    step = MicrobatchStep(loss, plan.aggregate(), plan.accumulate)
    first = PARAMS.copy(), plan.aggregate().init(PARAMS)  # the step uses up its state
    _, state = jaxdp.fit(step, first, plan.microbatches(np.tile(DATA, (10, 1)), 10))
    assert plan.guarantee(state).epsilon == pytest.approx(5.61, abs=0.01)


@pytest.mark.parametrize(("batch_size", "microbatch"), [(30, 7), (30, 64), (0.5, 2)])
def test_microbatches_give_the_same_update_as_one_piece(batch_size, microbatch):
    whole, _ = run(make_plan(batch_size=batch_size, key=1))
    plan = make_plan(batch_size=batch_size, key=1)
    state = plan.aggregate().init(PARAMS)
    for microbatches, expected in zip(plan.microbatches(DATA, microbatch), whole, strict=True):
        total = None
        for batch, mask in microbatches:
            assert len(batch) == microbatch
            total = jax.jit(plan.accumulate)(total, grads_of(batch, mask))
        update, state = plan.aggregate().update(total, state)
        assert_close(update, expected)


def test_a_whole_run_compiles_a_handful_of_times():
    plan, traces = make_plan(num_examples=10_000, batch_size=200, steps=2000, key=0), []
    step = jax.jit(lambda batch, mask: traces.append(batch.shape))
    for item in plan.batches(np.zeros((10_000, 1))):
        step(*item)
    assert len(traces) <= 3


@pytest.mark.parametrize(
    "data",
    [
        {"x": jnp.asarray(DATA), "index": np.arange(100) + 1},
        Records(),
        [Records()[i] for i in range(100)],
    ],
)
@pytest.mark.parametrize("batch_size", [0.5, 10])
def test_arrays_and_sources_are_read_alike_and_padding_copies_no_record(data, batch_size):
    settings = {"batch_size": batch_size, "key": 3}
    for (batch, mask), (expected, _) in zip(
        make_plan(**settings).batches(data), make_plan(**settings).batches(DATA), strict=True
    ):
        np.testing.assert_array_equal(batch["x"], expected)
        np.testing.assert_array_equal(batch["x"][mask], DATA[batch["index"][mask] - 1])
        assert not batch["x"][~mask].any()
        assert not batch["index"][~mask].any()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter(DATA), "__getitem__"),
        ((row for row in DATA), "__getitem__"),
        (DATA[:99], "99 rows"),
        ((DATA, DATA[:5]), "5 and 100 rows"),
        (list(range(7)), "7 rows"),
    ],
)
def test_iterators_and_data_of_another_length_are_refused(data, message):
    with pytest.raises(jaxdp.InputError, match=message):
        make_plan().batches(data)


def test_batches_go_on_where_they_stopped_and_then_raise():
    unbroken, plan = (
        [batch.tolist() for batch, _ in make_plan(key=0).batches(DATA)],
        make_plan(key=0),
    )
    resumed = [*itertools.islice(plan.batches(DATA), 2), *plan.batches(DATA)]
    assert [batch.tolist() for batch, _ in resumed] == unbroken
    for draw in plan.batches, lambda data: plan.microbatches(data, 4):
        with pytest.raises(jaxdp.InputError, match="budget is spent"):
            draw(DATA)


def test_an_early_stop_is_charged_for_the_batches_drawn():
    plan = make_plan()
    assert plan.guarantee(run(plan, steps=2)[1]).steps == 2


def test_unseeded_plans_share_neither_batches_nor_noise():
    first, second = (next(make_plan(batch_size=50).batches(DATA))[0] for _ in range(2))
    assert first.tolist() != second.tolist()
    assert not np.any(run(make_plan(), DATA * 0)[0] == run(make_plan(), DATA * 0)[0])


def test_a_seeded_plan_says_so_and_never_replays_its_noise():
    plan = make_plan(key=0)
    (first, _), (second, state) = (run(plan, DATA * 0, steps=2) for _ in range(2))
    assert (
        plan.aggregate().init(PARAMS).release.noise.key.tolist()
        != plan.aggregate().init(PARAMS).release.noise.key.tolist()
    )
    assert not np.any(first == second)
    assert "seed" in str(plan.guarantee(state))
    assert "seed" not in str(make_plan().guarantee_after(0))


def test_the_aggregate_refuses_what_it_cannot_vouch_for():
    aggregate = make_plan().aggregate()
    state = aggregate.init(PARAMS)
    for grads, message in [
        (DATA, "not a plain pytree"),
        (grads_of(DATA, None), "without a mask"),
        (
            make_plan(max_norm=2.0).accumulate(None, grads_of(DATA, np.ones(100, bool))),
            "not clipped by this plan",
        ),
    ]:
        with pytest.raises(jaxdp.InputError, match=message):
            aggregate.update(grads, state)
    with pytest.raises(jaxdp.InputError, match="MultiSteps"):
        optax.MultiSteps(aggregate, 2).init(PARAMS)
    with pytest.raises(jaxdp.InputError, match="would be reused"):
        jax.jit(aggregate.init)(PARAMS)


def test_a_running_sum_cannot_be_rescaled():
    with pytest.raises(TypeError):
        optax.tree.scale(2.0, make_plan().accumulate(None, grads_of(DATA, np.ones(100, bool))))


def test_guarantee_raises_if_noise_was_drawn_more_often_than_batches():
    plan = make_plan()
    _, state = run(plan)
    _, state = plan.aggregate().update(grads_of(DATA, np.ones(100, bool)), state)
    with pytest.raises(jaxdp.InputError, match="6 times for 5 batches"):
        plan.guarantee(state)


@pytest.mark.parametrize(
    "draw", [lambda plan: [plan.batches(DATA)], lambda plan: plan.microbatches(DATA, 4)]
)
def test_guarantee_raises_if_several_batches_shared_one_draw_of_noise(draw):
    plan, total = make_plan(), None
    for batch, mask in itertools.chain.from_iterable(draw(plan)):
        total = plan.accumulate(total, grads_of(batch, mask))
    _, state = plan.aggregate().update(total, plan.aggregate().init(PARAMS))
    with pytest.raises(jaxdp.InputError, match="more than one batch"):
        plan.guarantee(state)


def test_guarantee_raises_if_the_state_was_not_passed_on():
    plan = make_plan()
    aggregate = plan.aggregate()
    first = aggregate.init(PARAMS)
    for batch, mask in plan.batches(DATA):
        _, second = aggregate.update(grads_of(batch, mask), first)
    for state in first, second, (second, second):
        with pytest.raises(jaxdp.InputError, match="reused"):
            plan.guarantee(state)


def test_lists_of_numbers_are_arrays_and_records_may_hold_keys():
    keys = jax.random.split(jax.random.key(0), 100)
    records = [{"x": DATA[i].tolist(), "index": i, "key": keys[i]} for i in range(100)]
    for data in records, {"x": DATA.tolist(), "index": list(range(100)), "key": keys}:
        batch, mask = next(make_plan(key=0).batches(data))
        np.testing.assert_array_equal(batch["x"][mask], DATA[batch["index"][mask]])
        assert (batch["key"][mask] == keys[batch["index"][mask]]).all()


def test_guarantee_raises_for_a_state_from_elsewhere():
    plan = make_plan()
    run(plan)
    for state in run(make_plan())[1], jaxdp.dp_aggregate(1.0, 1.0, 10).init(PARAMS):
        with pytest.raises(jaxdp.InputError, match="does not come from this plan"):
            plan.guarantee(state)


def test_settings_cannot_change():
    with pytest.raises(AttributeError, match="Make a new plan"):
        make_plan().noise_multiplier = 5.0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_size": 101}, "Use at most 100"),
        ({"batch_size": 2.5, "sampling": "fixed"}, "whole number"),
        ({"delta": 0.01}, "not under 1/N"),
        ({"noise_multiplier": 0}, "above 0"),
        ({"epochs": 2}, "either epochs or steps"),
        ({"sampling": "weighted"}, "Use one of"),
    ],
)
def test_bad_settings_are_errors(changes, message):
    with pytest.raises(jaxdp.InputError, match=message):
        make_plan(**changes)
