"""The scikit-learn estimators fit a table as it comes, and keep nothing of its rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import metrics
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxdp

ROWS = 4000


def clinic(seed):
    """A table, each row's outcome, and its true chance."""
    random = np.random.default_rng(seed)
    fever, is_east = random.normal(size=ROWS), random.random(ROWS) < 0.5
    table = pd.DataFrame(
        {
            "patient_id": np.arange(ROWS) + 71_000_000,
            "temperature": np.where(random.random(ROWS) < 0.02, np.nan, 37 + 0.5 * fever),
            "ward": pd.Categorical(np.where(is_east, "east", "west")),
            "admitted": pd.Timestamp("2020")
            + pd.to_timedelta(random.integers(999, size=ROWS), "D"),
        }
    )
    chances = special.expit(2 * fever + 2 * is_east - 2)
    return table, np.where(random.random(ROWS) < chances, "Yes", "no"), chances


@pytest.fixture(scope="module")
def fitted():
    table, labels, _ = clinic(0)
    table["ward"] = table.ward.cat.add_categories("zqxcanary")
    table.loc[0, "ward"], labels[1] = "zqxcanary", "zqx"
    with pytest.warns(UserWarning, match="Not private") as warned:
        model = jaxdp.PrivateClassifier(random_state=987_654_321).fit(table, labels)
    return model, " ".join(str(warning.message) for warning in warned)


def test_a_frame_of_mixed_types_gives_the_true_chances(fitted):
    (model, _), (table, _, chances) = fitted, clinic(1)
    assert model.classes_.tolist() == ["Yes", "no"]
    assert np.abs(model.predict_proba(table)[:, 0] - chances).mean() < 0.06
    assert (model.guarantee_.epsilon, model.guarantee_.unit) == (3, "example")


def test_a_rare_label_and_an_identifier_are_left_out_and_named(fitted):
    (model, warnings), (table, _, _) = fitted, clinic(1)
    assert "1 rows have a label too rare" in warnings
    assert "Left out as identifiers: patient_id." in warnings
    np.testing.assert_array_equal(*map(model.predict_proba, (table, table.assign(patient_id=7))))


def test_a_pickle_predicts_the_same_and_holds_no_row(fitted):
    (model, _), (table, _, _) = fitted, clinic(1)
    kept = pickle.dumps(model)
    np.testing.assert_array_equal(pickle.loads(kept).predict(table), model.predict(table))
    assert b"zqx" not in kept
    assert b"zqx".hex().encode() not in kept
    assert len(kept) < 2 * ROWS


def test_a_label_far_from_zero_is_learnt_for_users_with_several_rows():
    x = np.random.default_rng(0).normal(size=(2 * ROWS, 2))
    y = 1e6 + 10 * x[:, 0]
    model = jaxdp.PrivateRegressor(random_state=0).fit(x, y, users=np.arange(2 * ROWS) // 2)
    assert metrics.r2_score(y, model.predict(x)) > 0.95
    assert model.guarantee_.unit == "user"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"too few rows.*classes=\[\.\.\.\]"),
        ({"classes": [0, 2]}, "y has the label 1. Add it"),
        ({"classes": "01"}, "is no list"),
        ({"epsilon": 0}, "epsilon"),
        ({"settings": {"noise_multiplier": 0}}, "which the estimator sets"),
        ({"settings": {"mechanism": "none"}}, "guarantee|epsilon"),
        ({"schema": {"age": [0, 1]}}, "'age' in schema"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(jaxdp.InputError, match=message):
        jaxdp.PrivateClassifier(**arguments).fit(np.eye(6), [0, 1] * 3)


# The checks use a few dozen rows. So ε is large, and the facts that so few cannot give are public.
FEW_ROWS = {"epsilon": 30, "settings": {"sampling": "shuffle"}, "random_state": 0}


@pytest.mark.slow
@parametrize_with_checks(
    [
        jaxdp.PrivateClassifier(classes="public", **FEW_ROWS),
        jaxdp.PrivateRegressor(bounds=(-4, 4), **FEW_ROWS),
    ]
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_column_of_intervals_is_categories():
    x = np.random.default_rng(0).uniform(size=2000)
    bands = pd.DataFrame({"band": pd.cut(x, 4)})
    assert jaxdp.PrivateClassifier(random_state=0).fit(bands, x > 0.5).score(bands, x > 0.5) > 0.99
