"""A finished run gives in Python what `jaxdp predict` gives."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxdp
from tests.cli.calls import result_of
from tests.data.tables import people, write

STORED = Path(__file__).parent.parent / "stored"


def test_every_form_of_rows_gets_the_files_predictions(capsys):
    write("people.csv", people(400))
    result_of(capsys, "train", "--data=people.csv", "--mechanism=none", "--out=run")
    written = result_of(capsys, "predict", "--run=run", "--data=people.csv")
    run = jaxdp.load_run(Path("run"))
    assert (run.classes, run.guarantee) == (["No", "Yes"], None)
    expected = np.array([written["probability_No"], written["probability_Yes"]]).T
    np.testing.assert_allclose(expected.sum(axis=1), 1, rtol=1e-6)
    np.testing.assert_array_equal(expected.max(axis=1), written["probability"])

    frame = pd.read_csv("people.csv")
    dated = pd.read_csv("people.csv", parse_dates=[3])
    for rows in (
        frame,
        dated,
        dated.assign(joined=dated["joined"].dt.to_period("D")),
        frame[frame.columns[-2::-1]],
        frame.astype({frame.columns[1]: "category"}),
        frame.to_dict("records"),
        frame.to_dict("list"),
        frame.to_numpy(),
        pa.Table.from_pandas(frame),
        Path("people.csv"),
    ):
        np.testing.assert_allclose(run.predict_proba(rows), expected, atol=1e-6)
    assert run.predict(frame).tolist() == written["prediction"]
    for row in frame.iloc[7], frame.iloc[7].to_dict():
        np.testing.assert_allclose(run.predict_proba(row), expected[7:8], atol=1e-6)

    one = frame.iloc[7].to_dict()
    blanks = [run.predict_proba(one | {"age": cell}) for cell in (None, np.nan, "", "N/A")]
    np.testing.assert_array_equal(blanks, [blanks[0]] * 4)
    for rows, message in (
        ({"age": 30}, "has no column"),
        ([one, one | {"age": "old"}], "row 2, has 'old' in column 'age'"),
        (one | {"age": {"years": 3}}, "lists or records in column 'age'"),
        (one | {"age": [1, 2]}, "several lengths"),
        (frame.to_dict(), "lists or records for cells"),
        (frame[:0], "holds no rows"),
        ([], "no table"),
        (5, "no table"),
    ):
        with pytest.raises(jaxdp.InputError, match=message):
            run.predict(rows)


@pytest.mark.parametrize(
    ("version", "rows"), [("1", "people.csv"), ("2", "new.csv"), ("3", "new.csv")]
)
def test_a_stored_run_predicts_as_it_did_and_states_a_true_guarantee(version, rows):
    run, frame = jaxdp.load_run(STORED / version / "run"), pd.read_csv(STORED / version / rows)
    then = json.loads((STORED / version / "predictions.json").read_text())
    assert run.predict(frame).tolist() == then["prediction"]
    np.testing.assert_allclose(run.predict_proba(frame).max(axis=1), then["probability"], atol=1e-5)
    stated = json.loads((STORED / version / "run/result.json").read_text())["privacy"]
    assert run.guarantee.epsilon == pytest.approx(stated["epsilon"], rel=1e-3)
    assert run.guarantee.delta >= stated["delta"] * (1 - 1e-9)


def test_a_guarantee_that_the_ledger_does_not_bear_out_is_refused():
    shutil.copytree(STORED / "2/run", "run")
    result = json.loads(Path("run/result.json").read_text())
    result["privacy"]["epsilon"] /= 2
    Path("run/result.json").write_text(json.dumps(result))
    with pytest.raises(jaxdp.InputError, match="does not bear out"):
        _ = jaxdp.load_run("run").guarantee


def test_arrays_get_their_runs_own_accuracy(capsys):
    result = result_of(capsys, "train", "--mechanism=none", "--epochs=3", "--out=run")
    run, (x, y) = jaxdp.load_run("run"), jaxdp.data.load("digits").held_out
    assert np.mean(run.predict(x) == y) == pytest.approx(result["test_accuracy"])
    with pytest.raises(jaxdp.InputError, match=r"took float rows of shape \(8, 8\)"):
        run.predict(x[0])


@pytest.mark.slow
def test_a_text_run_continues_a_prompt(capsys):
    Path("a.txt").write_text("red apples are sweet\ngreen limes taste sour\n" * 100)
    flags = "--mechanism=none", "--model=gpt", "--max_length=24", "--epochs=40"
    result_of(capsys, "train", "--data=a.txt", *flags, "--out=run")
    run = jaxdp.load_run("run")
    assert run.predict("red apples").tolist() == [" are sweet"]
    with pytest.raises(jaxdp.InputError, match="predicts no classes"):
        run.predict_proba(["red"])
