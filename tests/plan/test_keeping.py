"""A loop that keeps to its plan gets the plan's guarantee, however it is written."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdp
from jaxdp.gradients.provenance import host_marks, provenance
from tests.plan.loops import DATA, WEIGHTS, Loop, X, loss, make_optimizer, make_plan


def mapped(batches):
    return (((2 * x, 1 - y), mask) for (x, y), mask in batches)


def maps_each_row(loop):
    return loop.run(loop.first, mapped(loop.batches()))


def masks_out_more_rows(loop):
    return loop.run(
        loop.first, (((x, y), mask & (x[:, 1] > -1)) for (x, y), mask in loop.batches())
    )


def does_both_to_a_list(loop):
    return loop.run(
        loop.first, [((x, y), mask & (x[:, 1] > -2)) for (x, y), mask in mapped(loop.batches())]
    )


def moves_a_list_to_the_device_and_reverses_it(loop):
    return loop.run(loop.first, jax.device_put(list(loop.batches()))[::-1])


def skips_batches(loop):
    return loop.run(loop.first, list(mapped(loop.batches()))[1::3])


def warms_up_with_its_first_batch(loop):
    batches = list(loop.batches())
    loop.step(loop.first, *batches[0])
    return loop.run(loop.first, batches)


def scans_each_epoch(loop):
    return loop.scan(loop.scan(loop.first, loop.batches(10)), mapped(loop.batches(10)))


def looks_at_a_batch_and_scans(loop):
    next(loop.batches())
    return loop.scan(loop.scan(loop.first, mapped(loop.batches(9))), loop.batches(10))


def starts_each_epoch_with_a_new_state(loop):
    return loop.run((loop.run(loop.first, loop.batches(10))[0], loop.fresh()[1]), loop.batches())


def rolls_back_only_its_weights(loop):
    return loop.run((WEIGHTS, loop.run(loop.first, loop.batches(10))[1]), loop.batches())


def keeps_its_best_state_for_the_end(loop):
    best = loop.run(loop.first, loop.batches(10))
    loop.run(best, loop.batches())
    return jax.device_get(best)


def does_arithmetic_on_a_copy_of_its_state(loop):
    state = loop.run(loop.first, loop.batches(10))
    (
        jax.tree.map(lambda leaf: leaf + 1, state),
        optax.tree.zeros_like(state),
        jax.eval_shape(lambda: state),
    )
    return loop.run(state, loop.batches())


def shares_frozen_weights_as_long_as_a_batch(loop):
    return loop.run(loop.first, ((batch, mask, X[:112], X[:144]) for batch, mask in loop.batches()))


@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
@pytest.mark.parametrize(
    "right",
    [
        *(
            maps_each_row,
            masks_out_more_rows,
            does_both_to_a_list,
            moves_a_list_to_the_device_and_reverses_it,
        ),
        *(
            skips_batches,
            warms_up_with_its_first_batch,
            scans_each_epoch,
            looks_at_a_batch_and_scans,
        ),
        *(
            starts_each_epoch_with_a_new_state,
            rolls_back_only_its_weights,
            keeps_its_best_state_for_the_end,
        ),
        *(does_arithmetic_on_a_copy_of_its_state, shares_frozen_weights_as_long_as_a_batch),
    ],
)
def test_a_loop_that_keeps_to_its_plan_gets_its_guarantee(right, sampling):
    loop = Loop(**{} if sampling == "poisson" else {"sampling": sampling})
    run = {
        "noise_multiplier": 2,
        "sampling_rate": 0.1,
        "steps": 20,
        "delta": 1e-5,
        "sampling": sampling,
    }
    assert loop.plan.guarantee(right(loop)).epsilon == pytest.approx(jaxdp.epsilon(**run))


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize("store", ["pickle", "flax"])
def test_a_resumed_run_draws_the_noise_of_an_unbroken_one(elsewhere, store):
    loop = Loop(key=None)
    half = loop.run(loop.first, loop.batches(10))
    snapshot, unbroken = loop.plan.snapshot(), loop.run(half, loop.batches())
    loop.restore(snapshot, elsewhere)
    if store == "flax":
        half = flax.serialization.from_bytes(loop.fresh(), flax.serialization.to_bytes(half))
    resumed = loop.run(
        pickle.loads(pickle.dumps(half)) if store == "pickle" else half, loop.batches()
    )
    np.testing.assert_array_equal(resumed[0], unbroken[0])
    assert loop.plan.guarantee(resumed).steps == 20


@pytest.mark.parametrize("seed", range(8))
def test_no_honest_loop_over_small_or_repeating_batches_is_refused(seed):
    # Their batches are often equal, empty, or too plain to be told apart.
    random = np.random.default_rng(seed)
    changes = [
        {"batch_size": 2},
        {"batch_size": 8},
        {"sampling": "shuffle", "batch_size": 4, "buffers": 1},
    ][seed % 3]
    loop, rows = Loop(num_examples=8, steps=200, **changes), random.integers(4, size=8)
    batches = loop.plan.batches((X[rows].round(seed % 2 * 3), DATA[1][rows]))
    batches = list(batches) if seed < 4 else batches

    def changed(x, y, mask):
        return (x * random.choice([1, 2]), y), mask & (
            random.random(len(mask)) < random.choice([0.5, 1])
        )

    state = loop.run(loop.first, (changed(*batch, mask) for batch, mask in batches))
    assert loop.plan.guarantee(state).steps == 200


def test_a_donated_state_is_seen_and_the_step_calls_no_host():
    plan = make_plan(sampling="fixed")
    optimizer = make_optimizer(plan)
    step, batches = jaxdp.make_step(loss, optimizer, donate=True), list(plan.batches(DATA))
    state = jaxdp.fit(step, (jnp.zeros(4), optimizer.init(WEIGHTS)), batches)
    assert plan.guarantee(state).steps == 20
    assert "callback" not in step.lower(state, *batches[0]).as_text()
    jaxdp.fit(step, (jnp.zeros(4), optimizer.init(WEIGHTS)), batches[:2])
    with pytest.raises(jaxdp.InputError, match="batch was reused"):
        plan.guarantee(state)


def test_the_wrappers_work_where_their_errors_send_them():
    plan, weights = make_plan(sampling="fixed"), optax.LookaheadParams.init_synced(WEIGHTS)
    inner = optax.lookahead(optax.apply_if_finite(optax.sgd(0.5), 3), 5, 0.5, reset_state=True)
    optimizer = optax.chain(plan.aggregate(), inner)

    @jax.jit
    def step(weights, state, batch, mask):
        updates, state = optimizer.update(
            jaxdp.per_example_grad(loss)(weights.fast, batch, mask=mask), state, weights
        )
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for batch in plan.batches(DATA):
        weights, state = step(weights, state, *batch)
    assert plan.guarantee(state).steps == 20
    assert weights.slow[0] > 0.5


@pytest.mark.parametrize("dtype", [np.float64, np.float16, jnp.bfloat16, np.uint8, np.int64, bool])
def test_the_host_and_the_device_mark_a_batch_alike_with_any_padding(dtype):
    values = (
        np.random.default_rng(0)
        .uniform(0, 3, (2, 100, 5, 3))
        .round(1)
        .astype(int if dtype is bool else dtype)
    )
    rows, others = values.astype(dtype)
    marks = host_marks(rows)
    assert marks[0].all()
    assert (marks[0] != host_marks(others)[0]).all()
    np.testing.assert_array_equal(
        jax.jit(provenance)(np.concatenate([rows, np.zeros_like(rows)])).marks, marks
    )
