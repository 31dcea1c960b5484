import numpy as np
import pytest

import jaxdp
from jaxdp import attacks


def test_extraction_compares_only_each_records_hidden_tokens():
    records = [[7, 1, 1, 1, 1], [8, 1, 0, 1, 1], [9, 1]]
    found = attacks.extract(
        lambda prefixes, count: np.ones((len(prefixes), count)), records, 1, threshold=0.8
    )
    assert (found.matched.tolist(), found.extracted.tolist()) == ([1, 0.75, 1], [True, False, True])
    with pytest.raises(jaxdp.InputError, match="nothing to extract"):
        attacks.extract(lambda *_: [], records, 2)


def test_an_unseen_secrets_exposure_averages_one_over_ln_2():
    unseen, others = np.random.default_rng(0).normal(size=(2, 20_000))
    assert attacks.exposure(unseen, others).mean() == pytest.approx(1 / np.log(2), abs=0.05)
    assert attacks.exposure([0], np.zeros(100)) == 0


def test_a_reference_model_removes_the_records_own_difficulty():
    difficulty, members = np.random.default_rng(0).normal(size=1000), np.arange(1000) < 500
    scores = attacks.loss_against_reference(difficulty - 0.01 * members, difficulty)
    assert attacks.roc(scores[members], scores[~members]).auc.value == 1
