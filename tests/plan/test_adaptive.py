import dp_accounting
import numpy as np
import pytest
from dp_accounting import rdp

import jaxdp
from tests.plan.runs import make_plan, run, stepper

ZEROS = np.zeros((100, 5000), np.float32)


def renyi_epsilon(phases, order):
    accountant = rdp.RdpAccountant([order])
    for steps, rate, noise in phases:
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise)), steps
        )
    return accountant.get_epsilon(1e-5)


def test_left_alone_it_lasts_as_planned():
    plan = make_plan(jaxdp.AdaptivePlan)
    updates, state = run(plan, ZEROS[:, :1])
    assert (len(updates), plan.guarantee(state).epsilon, plan.guarantee(state).accountant) == (
        12,
        3,
        "rdp_filter",
    )
    with pytest.raises(jaxdp.InputError, match="budget is spent"):
        plan.batches(ZEROS)


def test_it_runs_what_it_is_told_and_stops_at_the_last_step_that_fits():
    plan, seen = make_plan(jaxdp.AdaptivePlan, batch_size=50), []
    (update, state), first = stepper(plan, 5000), plan.noise_multiplier
    for batch, mask in plan.batches(ZEROS):
        mean, state = update(state, batch, mask)
        seen.append((mean.std(), mask.sum()))
        if len(seen) == 4:
            state = plan.adapt(state, noise_multiplier=2 * first, batch_size=100, max_norm=3)
    (stds, sizes), (early, late) = np.array(seen).T, plan.guarantee(state).phases
    assert (early, late) == ((4, 0.5, first), (len(seen) - 4, 1, 2 * first))
    np.testing.assert_allclose(stds, [first / 50] * 4 + [6 * first / 100] * late.steps, rtol=0.04)
    assert set(sizes[4:]) == {100}
    order = plan.ledger()["order"]
    assert (
        renyi_epsilon([early, late], order)
        <= 3
        < renyi_epsilon([early, late, (1, *late[1:])], order)
    )


def test_a_large_budget_is_not_lost_to_an_order_that_fails():
    plan = make_plan(jaxdp.AdaptivePlan, epsilon=50)
    assert plan.ledger()["order"] < 2
    plan.adapt(stepper(plan, 1)[1], noise_multiplier=10, batch_size=50)
    assert plan.steps_left() > 1000


def test_a_state_that_missed_a_change_has_no_guarantee():
    plan = make_plan(jaxdp.AdaptivePlan)
    _, state = run(plan, ZEROS[:, :1], steps=2)
    adapted = plan.adapt(state, noise_multiplier=10)
    with pytest.raises(jaxdp.InputError, match="state that adapt returns"):
        plan.guarantee(state)
    next(plan.batches(ZEROS))
    with pytest.raises(jaxdp.InputError, match="2 updates for 3 batches"):
        plan.adapt(adapted, noise_multiplier=1)
