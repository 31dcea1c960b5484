import numpy as np
import pytest

import jaxdp
from jaxdp.sampling.clients import Clients, UserSource
from tests.plan.runs import make_plan, run


@pytest.mark.parametrize("length", [1, 60, 700])
@pytest.mark.parametrize("mechanism", [{}, {"bands": 2}, {"kind": jaxdp.AdaptivePlan}])
def test_every_row_is_drawn_at_the_accounted_rate_whatever_the_true_count(length, mechanism):
    plan = make_plan(batch_size=25, steps=200, noisy_count=True, **mechanism)
    turns = np.array(
        [
            np.bincount(batch[mask], minlength=length)
            for batch, mask in plan.batches(np.arange(length))
        ]
    )
    assert turns.max() == 1
    assert turns.mean() == pytest.approx(0.25, abs=4 * np.sqrt(0.25 / turns.size))
    assert turns.sum(axis=0).min() > 20


def test_the_true_count_changes_neither_the_divisor_nor_the_guarantee():
    found = []
    for length in 90, 300:
        plan = make_plan(batch_size=100, steps=1, noise_multiplier=0.1, noisy_count=True)
        updates, state = run(plan, np.full((length, 1), 0.5, np.float32))
        assert updates[0, 0] == pytest.approx(0.5 * length / 100, abs=0.005)
        found.append(plan.guarantee(state))
    public = make_plan(batch_size=100, steps=1, noise_multiplier=0.1).guarantee_after(1)
    assert found[0] == found[1]
    assert (found[0].epsilon, found[0].not_covered) == (public.epsilon, public.not_covered[1:])
    assert "number of training" in public.not_covered[0]


def test_users_are_drawn_from_a_source_of_any_length():
    plan = jaxdp.Plan.calibrate(
        num_examples=5, batch_size=5, steps=1, epsilon=3, max_norm=1, unit="user", noisy_count=True
    )
    source = UserSource(Clients(np.arange(14), np.arange(14) // 2), 2, np.random.default_rng(0))
    rows = [rows[mask] for (rows, _), mask in next(plan.microbatches(source, 3))]
    assert sorted(np.concatenate(rows).ravel()) == list(range(14))


def test_whitening_divides_by_the_noisy_count():
    plan = make_plan(noise_multiplier=0.1, statistics_share=0.5, noisy_count=True)
    assert plan.whiten(np.tile([1.0, 0.0], (150, 1))).mean[0] == pytest.approx(1.5, abs=0.05)


@pytest.mark.parametrize("sampling", ["fixed", "shuffle"])
def test_samplers_that_need_the_true_count_refuse(sampling):
    with pytest.raises(jaxdp.InputError, match="needs the true number of examples"):
        make_plan(sampling=sampling, noisy_count=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((np.zeros(3), np.zeros(4)), "3 and 4 rows"),
        (np.zeros(0), "0 rows"),
        ([np.zeros(9)] * 2, "examples or columns"),
    ],
)
def test_data_with_no_one_length_is_refused(data, message):
    with pytest.raises(jaxdp.InputError, match=message):
        make_plan(noisy_count=True).batches(data)
