import numpy as np
import pytest

import jaxdp
from jaxdp.accounting.selection import RunCount
from tests.plan.runs import run

SHARED = {"num_examples": 20, "batch_size": 20, "steps": 2, "max_norm": 1, "epsilon": 2}


def test_a_search_returns_its_best_run_within_the_target():
    tried = []

    def train(plan, candidate):
        tried.append((plan, candidate, *run(plan, np.zeros((20, 3), np.float32))))
        return np.nan if candidate["rate"] == 9 else candidate["rate"], tried[-1][-1]

    candidates = [{"rate": 9}, {"rate": 2, "steps": 8}, {"rate": 1}]
    best = jaxdp.tune(train, candidates, **SHARED, mean_runs=6, key=2)
    assert {candidate["rate"] for _, candidate, *_ in tried} == {9, 2, 1}
    assert (best.candidate, best.score, best.guarantee.steps) == (candidates[1], 2, 8)
    # No noise is used twice.
    assert len({tuple(updates[0]) for *_, updates, _ in tried}) == len(tried)
    for plan, *_ in tried:
        curve = jaxdp.TradeOff.gaussian(plan.steps**0.5 / plan.noise_multiplier)
        assert RunCount(6, "geometric").epsilon([curve], 1e-5) == pytest.approx(2, rel=0.01)
    assert 1.98 < best.guarantee.epsilon <= 2
    assert "hyperparameter tuning" not in best.guarantee.not_covered


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        ([], "one or more candidates"),
        ([{"noise_multiplier": 1}], "the search sets them"),
        ([{}, {"sampling": "shuffle"}], "agree on"),
        ([{"steps": steps} for steps in range(1, 18)], "at most 16"),
    ],
)
def test_candidates_that_void_the_guarantee_are_refused(candidates, message):
    with pytest.raises(jaxdp.InputError, match=message):
        jaxdp.tune(pytest.fail, candidates, **SHARED)
