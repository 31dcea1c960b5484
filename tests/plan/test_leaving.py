"""A loop that leaves its plan gets an error that names the mistake, and no guarantee."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec

import jaxdp
from tests.plan.loops import DATA, WEIGHTS, Loop, X, loss, make_optimizer, make_plan

MISTAKES = {}


def mistake(message):
    return lambda loop: MISTAKES.setdefault(loop, message) and loop


def mapped(batches):
    return (((2 * x, y.astype(np.float32) * 0.9), mask) for (x, y), mask in batches)


@mistake("rewound")
def starts_each_epoch_from_the_first_state(loop):
    state = loop.first
    for _ in range(2):
        state = loop.run((state[0], loop.first[1]), loop.batches(10))
    return state


@mistake("rewound")
def starts_each_scanned_epoch_from_the_first_state(loop):
    return loop.scan((loop.scan(loop.first, loop.batches(10))[0], loop.first[1]), loop.batches(10))


@mistake("rewound")
def rolls_back_to_its_best(loop):
    best = loop.run(loop.first, loop.batches(8))
    loop.run(best, loop.batches(1))
    return loop.run(best, loop.batches())


@mistake("rewound")
def sets_its_counts_to_zero(loop):
    return loop.run(
        optax.tree.set(loop.run(loop.first, loop.batches(10)), count=jnp.int32(0)), loop.batches()
    )


def _old_state_with_new_snapshot(loop, elsewhere, steps):
    old = loop.run(loop.first, loop.batches(5))
    loop.run(old, loop.batches(steps))
    loop.restore(loop.plan.snapshot(), elsewhere)
    return old


@mistake("rewound")
def pairs_an_old_state_with_a_new_snapshot(loop):
    return loop.run(_old_state_with_new_snapshot(loop, False, 5), loop.batches())


@mistake("rewound")
def pairs_them_in_another_process(loop):
    return loop.run(_old_state_with_new_snapshot(loop, True, 5), loop.batches())


@mistake("older than the snapshot")
def pairs_them_in_another_process_and_never_catches_up(loop):
    return loop.run(_old_state_with_new_snapshot(loop, True, 10), loop.batches())


@mistake("rewound")
def pairs_them_in_another_process_and_scans(loop):
    return loop.scan(_old_state_with_new_snapshot(loop, True, 5), loop.batches())


@mistake("rewound")
def rolls_back_and_then_resumes_in_another_process(loop):
    loop.run(loop.first, loop.batches(2))
    state = loop.run(loop.first, loop.batches(8))
    loop.restore(loop.plan.snapshot(), elsewhere=True)
    return loop.run(state, loop.batches())


@mistake("more rows than the plan drew")
def concatenates_four_views(loop):
    views = (
        ((np.concatenate([x + k for k in range(4)]), np.tile(y, 4)), np.tile(m, 4))
        for (x, y), m in loop.batches()
    )
    return loop.run(loop.first, views)


@mistake("more rows than the plan drew")
def passes_all_the_data(loop):
    return loop.run(loop.first, ((DATA, np.ones(1000, bool)) for _ in loop.batches()))


@mistake("more rows than the plan drew|reused")
def passes_one_slice_with_a_mask_of_ones(loop):
    return loop.run(
        loop.first, (((X[:100], DATA[1][:100]), np.ones(100, bool)) for _ in loop.batches())
    )


@mistake("batch was reused")
def passes_the_first_batch_every_time(loop):
    batches = list(loop.batches())
    return loop.run(loop.first, [batches[0]] * 20)


@mistake("batch was reused|more rows")
def passes_the_first_batch_every_time_after_a_map(loop):
    batches = list(mapped(loop.batches()))
    return loop.run(loop.first, [batches[0]] * 20)


@mistake("batch was reused|more rows")
def scans_over_the_first_batch(loop):
    return loop.scan(loop.first, list(loop.batches())[:1] * 20)


@mistake("batch was reused")
def passes_its_own_rows_with_the_plans_masks(loop):
    return loop.run(
        loop.first, (((X[: len(mask)], DATA[1][: len(mask)]), mask) for _, mask in loop.batches())
    )


@mistake("batch was reused")
def takes_turns_with_two_batches(loop):
    return loop.run(loop.first, list(loop.batches())[:2] * 10)


def _epochs(loop, batches, start):
    state = loop.first
    for _ in range(10):
        state = loop.run((state[0], start(state)[1]), batches)
    return state


@mistake("200 times for 20 batches")
def reuses_a_list_for_ten_epochs(loop):
    return _epochs(loop, list(loop.batches()), lambda state: state)


@mistake("rewound")
def reuses_a_list_from_the_first_state(loop):
    return _epochs(loop, list(loop.batches()), lambda _: loop.first)


@mistake("batch was reused")
def reuses_a_list_with_a_new_state_each_epoch(loop):
    return _epochs(loop, list(mapped(loop.batches())), lambda _: loop.fresh())


def _old_snapshot(loop):
    old = loop.run(loop.first, loop.batches(5))
    snapshot, new = loop.plan.snapshot(), loop.run(old, loop.batches())
    loop.restore(snapshot)
    return old, new


@mistake("rewound")
def restores_an_old_snapshot_and_state_with_newer_weights(loop):
    old, new = _old_snapshot(loop)
    return loop.run((new[0], old[1]), loop.batches())


@mistake("batch was reused")
def restores_an_old_snapshot_with_newer_weights_and_a_new_state(loop):
    _, new = _old_snapshot(loop)
    return loop.run((new[0], loop.fresh()[1]), loop.batches())


@mistake("35 times for 20 batches")
def restores_an_old_snapshot_with_a_newer_state(loop):
    return loop.run(_old_snapshot(loop)[1], loop.batches())


def _two_models(loop, other):
    state, other = loop.first, (WEIGHTS + 1, other[1])
    for batch in loop.batches():
        state, other = loop.step(state, *batch), loop.step(other, *batch)
    return state


@mistake("batch was reused")
def feeds_two_aggregates_and_shows_one(loop):
    return _two_models(loop, loop.fresh())


@mistake("rewound or copied")
def feeds_two_models_that_start_from_one_state(loop):
    return _two_models(loop, loop.first)


@mistake("rewound or copied")
def maps_one_state_over_two_models(loop):
    states = (
        np.stack([WEIGHTS, WEIGHTS + 1]),
        jax.tree.map(lambda leaf: jnp.stack([leaf] * 2), loop.first[1]),
    )
    return jax.tree.map(
        lambda leaf: leaf[0], jax.vmap(loop.step, (0, None, None))(states, *next(loop.batches()))
    )


@mistake("reads its own batch")
def shares_its_batch_through_jit(loop):
    return loop.run(loop.first, ((batch, mask, batch[0]) for batch, mask in loop.batches()))


@pytest.mark.parametrize(
    "changes", [{}, {"key": None}, {"sampling": "fixed"}], ids=["seeded", "unseeded", "fixed"]
)
@pytest.mark.parametrize("wrong", MISTAKES, ids=lambda wrong: wrong.__name__)
def test_a_loop_that_leaves_its_plan_gets_no_guarantee(wrong, changes):
    loop = Loop(**changes)
    state = wrong(loop)
    with pytest.raises(jaxdp.InputError, match=MISTAKES[wrong]):
        loop.plan.guarantee(state)


def test_the_mistake_is_logged_while_the_loop_still_runs(caplog):
    loop = Loop()
    for batch in loop.batches(18):
        jax.block_until_ready(loop.step(loop.first, *batch))
    assert caplog.text.count("This run will have no guarantee") == 1


@pytest.mark.parametrize("knows_weights", ["gradients", "update"])
def test_a_replay_from_other_weights_is_refused_though_the_gradients_do_not_show_it(knows_weights):
    plan = make_plan(sampling="fixed", steps=1)
    aggregate, (batch, mask) = plan.aggregate(), next(plan.batches(X))

    @jax.jit
    def update(weights, state):
        if knows_weights == "update":
            return aggregate.update(jaxdp.as_per_example(batch, mask), state, weights)[1]
        return aggregate.update(jaxdp.per_example_grad(jnp.dot)(weights, batch, mask=mask), state)[
            1
        ]

    first = aggregate.init(WEIGHTS)
    assert plan.guarantee(update(WEIGHTS, first)) == plan.guarantee(update(WEIGHTS, first))
    with pytest.raises(jaxdp.InputError, match="rewound"):
        plan.guarantee(update(WEIGHTS + 1, first))


@pytest.mark.parametrize("closes_over_state", [False, True])
def test_two_updates_from_one_state_in_one_step_are_refused_at_once(closes_over_state):
    plan = make_plan()
    aggregate, (batch, mask) = plan.aggregate(), next(plan.batches(DATA))
    first = aggregate.init(WEIGHTS)

    def step(state, pass_on):
        weights, state = WEIGHTS, first if closes_over_state else state
        for _ in range(2):
            update, new = aggregate.update(
                jaxdp.per_example_grad(loss)(weights, batch, mask=mask), state
            )
            weights, state = weights - update, new if pass_on else state
        return state

    jax.jit(step, static_argnums=1).trace(first, True)
    with pytest.raises(jaxdp.InputError, match="One optimizer state is used for two updates"):
        jax.jit(step, static_argnums=1).trace(first, False)


@pytest.mark.parametrize(
    ("undone", "keeps_state", "is_refused"),
    [(0, False, True), (2, False, True), (None, False, False), (2, True, False)],
)
def test_a_step_may_undo_its_weights_and_not_its_state(undone, keeps_state, is_refused):
    plan = make_plan(sampling="fixed", steps=6)
    aggregate = plan.aggregate()

    @jax.jit
    def step(weights, state, batch, mask, is_good):
        update, new = aggregate.update(
            jaxdp.per_example_grad(loss)(weights, batch, mask=mask), state
        )
        weights, chosen = optax.tree.where(is_good, (weights - update, new), (weights, state))
        return weights, new if keeps_state else chosen

    next(plan.batches(DATA))  # a look at the shapes, which is no gap
    weights, state = jnp.asarray(WEIGHTS), aggregate.init(WEIGHTS)
    for number, batch in enumerate(plan.batches(DATA)):
        weights, state = step(weights, state, *batch, number != undone)
    if is_refused:
        with pytest.raises(jaxdp.InputError, match=f"batch {undone + 2} left no update"):
            plan.guarantee(state)
    else:
        assert plan.guarantee(state) == plan.guarantee_after(6)


def test_correlated_noise_takes_its_batches_in_order():
    loop = Loop(bands=2, steps=4)
    state = loop.run(loop.first, list(loop.batches())[::-1])
    with pytest.raises(jaxdp.InputError, match="Keep their order"):
        loop.plan.guarantee(state)


def test_a_batch_that_its_loss_reads_is_refused_at_once():
    (batch, mask), grad = next(make_plan().batches(DATA)), jaxdp.per_example_grad
    for call in (
        lambda batch: grad(loss)(WEIGHTS, batch, batch[0], mask=mask),
        lambda batch: grad(lambda w, one: jax.nn.logsumexp(batch[0] @ w * (one[0] @ w)))(
            WEIGHTS, batch, mask=mask
        ),
    ):
        for compile_ in jax.jit, lambda call: call:
            with pytest.raises(jaxdp.InputError, match="reads its own batch"):
                compile_(call)(batch)


def test_negatives_made_from_the_batch_get_no_guarantee():
    loop = Loop()
    state = loop.run(
        loop.first, ((batch, mask, np.tanh(batch[0][:, :2])) for batch, mask in loop.batches())
    )
    with pytest.raises(jaxdp.InputError, match="changes its shape with the batch's"):
        loop.plan.guarantee(state)


@pytest.mark.parametrize(
    "aggregate", [lambda: make_plan().aggregate(), lambda: jaxdp.dp_aggregate(1, 1, 100, key=0)]
)
def test_wrappers_that_skip_or_rewind_the_aggregate_are_refused(aggregate):
    with pytest.raises(jaxdp.InputError, match="apply_if_finite around the aggregate"):
        optax.apply_if_finite(optax.chain(aggregate(), optax.sgd(1)), 3).init(WEIGHTS)
    optimizer = optax.lookahead(optax.chain(aggregate(), optax.sgd(1)), 5, 0.5, reset_state=True)
    weights, (batch, mask) = (
        optax.LookaheadParams.init_synced(WEIGHTS),
        next(make_plan().batches(DATA)),
    )
    grads = jaxdp.per_example_grad(loss)(WEIGHTS, batch, mask=mask)
    with pytest.raises(jaxdp.InputError, match=r"lookahead.* around the aggregate"):
        jax.eval_shape(optimizer.update, grads, optimizer.init(weights), weights)


@pytest.mark.parametrize("check_vma", [False, True])
def test_shard_map_is_refused(check_vma):
    loop, mesh, whole, rows = (
        Loop(),
        jaxdp.make_mesh("data=1"),
        PartitionSpec(),
        PartitionSpec("data"),
    )
    step = jaxdp.make_step(loss, make_optimizer(loop.plan))
    split = jax.shard_map(
        step, mesh=mesh, in_specs=(whole, rows, rows), out_specs=whole, check_vma=check_vma
    )
    with pytest.raises(jaxdp.InputError, match="Under shard_map"):
        jax.jit(split)(loop.first, *next(loop.batches()))
