import dp_accounting
import numpy as np
import pytest
from dp_accounting import pld

import jaxdp
from tests.plan.runs import make_plan, run, turns

SCHEDULES = {"noise_schedule": [2, 1], "batch_schedule": [1, 2, 3], "norm_schedule": [1, 0.5]}


def test_each_phase_runs_as_it_is_accounted():
    plan = make_plan(**SCHEDULES)
    noise, state = run(plan, np.zeros((100, 20_000), np.float32))
    z, size, norm = np.repeat([2, 1], 6), np.repeat([10, 20, 30], 4), np.repeat([1, 0.5], 6)
    np.testing.assert_allclose(noise.std(axis=1), z * norm / size, rtol=0.02)
    accountant, guarantee = (
        pld.PLDAccountant(value_discretization_interval=1e-3),
        plan.guarantee(state),
    )
    phases = (4, 0.1, 2), (2, 0.2, 2), (2, 0.2, 1), (4, 0.3, 1)
    for steps, rate, multiplier in phases:
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier)),
            steps,
        )
    assert (guarantee.phases, guarantee.epsilon) == (
        phases,
        pytest.approx(accountant.get_epsilon(1e-5), rel=1e-3),
    )
    assert "for 4, then at rate 0.2 and noise multiplier 2 for 2, then" in str(guarantee)
    assert plan.guarantee_after(3) == make_plan(noise_multiplier=2).guarantee_after(3)


def test_batches_follow_their_schedule_and_epochs_count_them():
    sizes = turns(make_plan(batch_schedule=[1, 2.5], sampling="fixed", steps=None, epochs=7)).sum(
        axis=1
    )
    assert sizes.tolist() == [10] * 20 + [25] * 20
    sizes = turns(make_plan(batch_schedule=[1, 4], steps=400)).sum(axis=1).reshape(2, -1)
    np.testing.assert_allclose(
        [sizes.mean(axis=1), sizes.var(axis=1)], [[10, 40], [9, 24]], rtol=0.25
    )


def test_fixed_size_phases_compose_as_curves():
    plan = make_plan(noise_schedule=[3, 2], sampling="fixed")
    first, second = (jaxdp.TradeOff.gaussian(2 / z).subsample(0.1).repeat(6) for z in (3, 2))
    assert plan.guarantee_after(12).epsilon == pytest.approx(
        first.compose(second).epsilon(1e-5), rel=1e-6
    )


def test_a_shuffled_epoch_is_charged_at_its_least_noise_and_the_whole_is_calibrated():
    settings = {
        "num_examples": 100,
        "batch_size": 10,
        "epochs": 9,
        "max_norm": 1,
        "sampling": "shuffle",
    }
    plan = jaxdp.Plan.calibrate(epsilon=2, noise_schedule=[1, 3], **settings)
    exact = jaxdp.TradeOff.gaussian((5 + 4 / 3**2) ** 0.5 / plan.noise_multiplier).epsilon(1e-5)
    assert 1.99 < plan.guarantee_after(90).epsilon == pytest.approx(exact, rel=1e-4)
    assert plan.guarantee_after(90).epsilon <= 2


def test_one_skipped_batch_voids_a_schedule():
    plan = make_plan(**SCHEDULES)
    next(plan.batches(np.arange(100)))
    with pytest.raises(jaxdp.InputError, match="11 updates for 12 batches"):
        plan.guarantee(run(plan, np.zeros((100, 1), np.float32))[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm_schedule": [1, 2, 3], "steps": 2}, "more factors"),
        ({"noise_schedule": [1, 0]}, "noise_schedule=0"),
        ({"noise_schedule": [1, 1e-9]}, "no privacy at all"),
        ({"norm_schedule": lambda step: 1}, "1 to 16 factors"),
        ({"batch_schedule": [1, 11]}, "exceeds the 100"),
        ({"batch_schedule": [1, 2], "sampling": "shuffle"}, "one batch size"),
        ({"norm_schedule": [1, 2], "clipping": "adaptive"}, "Drop one"),
    ],
)
def test_a_bad_schedule_is_refused(changes, message):
    with pytest.raises(jaxdp.InputError, match=message):
        make_plan(**changes)
