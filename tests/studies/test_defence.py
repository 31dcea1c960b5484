import numpy as np
import pytest

import jaxdp


def test_each_round_rescores_what_is_left_and_the_last_model_has_only_the_kept():
    def train(kept):  # example 1 hides behind example 0
        return kept.tolist(), np.where(kept, [9, 1 if kept[0] else 8, 5, 4, 3], np.nan)

    once, twice = (jaxdp.defend(train, 5, fraction=0.4, rounds=rounds) for rounds in (1, 2))
    assert (once.dropped_in.tolist(), twice.dropped_in.tolist()) == (
        [1, 0, 1, 0, 0],
        [1, 2, 0, 0, 0],
    )
    assert (twice.model, twice.undefended) == (twice.kept.tolist(), [True] * 5)
    assert twice.scores.tolist() == [9, 1, 5, 4, 3]


@pytest.mark.parametrize("seed", range(20))
def test_balance_drops_the_top_of_each_class_in_proportion(seed):
    random = np.random.default_rng(seed)
    labels = random.choice(["a", "b", "c", "d"], 200, p=[0.6, 0.3, 0.09, 0.01])
    scores, fraction = random.normal(size=200) + 10 * (labels == "c"), random.uniform(0.05, 0.6)
    found = jaxdp.defend(
        lambda _: (None, scores), 200, fraction=fraction, rounds=1 + seed % 3, labels=labels
    )
    assert (~found.kept).sum() == round(200 * fraction)
    for inside in (labels == label for label in set(labels)):
        assert abs((inside & ~found.kept).sum() - (~found.kept).mean() * inside.sum()) < 1
        assert scores[inside & found.kept].max() < scores[inside & ~found.kept].min(initial=np.inf)


def test_balance_drops_equal_parts_in_each_round_even_from_small_classes():
    found = jaxdp.defend(
        lambda _: (None, np.arange(100)), 100, rounds=5, labels=np.arange(100) // 10
    )
    assert np.bincount(found.dropped_in).tolist() == [90, 2, 2, 2, 2, 2]


@pytest.mark.parametrize(
    "settings",
    [
        {"fraction": 10},
        {"fraction": 0.01},
        {"fraction": np.nan},
        {"rounds": 0},
        {"rounds": 3},
        {"labels": [1]},
    ],
)
def test_bad_settings_are_refused_before_training(settings):
    with pytest.raises(jaxdp.InputError, match=next(iter(settings))):
        jaxdp.defend(lambda _: pytest.fail("trained"), 20, **settings)
