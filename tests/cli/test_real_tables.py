"""A table with narrow ranges and a rare outcome gives a model that can be trusted, or says not."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

import jaxdp
from jaxdp.cli.main import main
from tests.cli.calls import error_of, exact_of, result_of
from tests.data.tables import write

NAMES = ["temperature", "ph", "died"]


def ward(rows, seed, strength=1):
    """The inputs, the outcomes and their true chances."""
    random = np.random.default_rng(seed)
    normal = random.normal(size=(rows, 2))
    chances = special.expit(-3.5 + strength * normal @ [1, -1])
    return ([37.1, 7.4] + [0.7, 0.05] * normal).round(3), random.random(rows) < chances, chances


def write_ward(name, rows, seed, strength=1, positive="yes"):
    x, died, _ = ward(rows, seed, strength)
    return write(name, zip(*x.T, np.where(died, positive, "no"), strict=True), NAMES)


def test_a_rare_outcome_is_ranked_and_its_risks_are_true(capsys):
    write_ward("train.csv", 12_000, 0), write_ward("test.csv", 8000, 1)
    data = "--data=train.csv", "--test_data=test.csv", "--label=died"
    result = result_of(capsys, "train", *data, "--seed=0", "--out=run")
    (x, died, chances), run = ward(8000, 1), jaxdp.load_run("run")
    risks = run.predict_proba(x)[:, run.classes.index("yes")]
    assert metrics.roc_auc_score(died, risks) > metrics.roc_auc_score(died, chances) - 0.02
    assert risks.mean() == pytest.approx(chances.mean(), rel=0.15)
    exact = exact_of("run")
    assert exact["test_auc"] == pytest.approx(metrics.roc_auc_score(died, risks), abs=1e-4)
    assert exact["test_log_loss"] == pytest.approx(metrics.log_loss(died, risks), abs=1e-4)
    for name in "test_auc", "test_log_loss", "baseline_accuracy":
        assert 0 < abs(result[name] - exact[name]) < 3 * result["figure_noise"][name]
    assert run.guarantee.statistics_noise == result["privacy"]["statistics_noise"] is not None


def test_a_model_that_has_learnt_nothing_is_called_so_and_names_stay_text(capsys):
    name = "<script>yes"
    write_ward("a.csv", 3000, 0, strength=0, positive=name)
    flags = "--label=died", f"--classes=no,{name}", "--mechanism=none", "--epochs=2", "--seed=0"
    assert main(["train", "--data=a.csv", *flags, "--out=run"]) == 0
    words = "no better than that of always answering 'no', and the model ranks the rows little"
    assert words in capsys.readouterr().out
    page = Path("run/report.html").read_text()
    assert "always answering" in page
    assert "&lt;script&gt;yes" in page
    assert "<script" not in page
    assert json.loads(Path("run/result.json").read_text())["test_recall"] == {"no": 1, name: 0}


def test_only_a_tables_classifier_is_recalibrated(capsys):
    assert "for a table whose label is a class" in error_of(capsys, "train", "--recalibrate")
