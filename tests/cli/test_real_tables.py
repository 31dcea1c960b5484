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


def test_each_common_group_gets_its_own_figures(capsys):
    """The label follows the input in the east, and is a coin's toss in the west."""
    random = np.random.default_rng(0)
    x, sites = random.normal(size=12_000), random.choice(["East", "east ", "<b>west"], 12_000)
    labels = np.where(sites == "<b>west", random.random(12_000) < 0.5, x > 0)
    rows = [*zip(x.round(3), sites, labels, strict=True), *[(0, "zqx", True)] * 2]
    write("a.csv", rows, ["x", "site", "y"])
    flags = "--data=a.csv", "--label=y", "--group=Site", "--epochs=4", "--seed=0", "--out=run"
    groups = {
        name.lower(): group for name, group in result_of(capsys, "train", *flags)["groups"].items()
    }
    assert groups.keys() == {"east", "<b>west", "(all others)"}
    assert groups["(all others)"] is None
    exact = {name.lower(): group for name, group in exact_of("run")["groups"].items()}
    for name, accuracy, size in ("east", 1, 1600), ("<b>west", 0.5, 800):
        assert exact[name]["test_accuracy"] == pytest.approx(accuracy, abs=0.06)
        assert exact[name]["size"] == pytest.approx(size, rel=0.1)
        error = abs(groups[name]["test_accuracy"] - exact[name]["test_accuracy"])
        assert 0 < error < 3 * groups[name]["metric_noise"]
    page = Path("run/report.html").read_text()
    assert "&lt;b&gt;west" in page
    assert "zqx" not in page
    assert "--drop_duplicates" in error_of(capsys, "train", *flags[:3], "--drop_duplicates")


def test_arrays_in_raw_units_train_and_predict_as_standardised_ones_do(capsys):
    normal = np.random.default_rng(0).normal(size=(7000, 3))
    x, y = [37, 7.4, 50_000] + [0.7, 0.05, 9000] * normal, (normal[:, 0] > normal[:, 1]).astype(int)
    np.savez("a.npz", x_train=x[:6000], y_train=y[:6000], x_test=x[6000:], y_test=y[6000:])
    result_of(capsys, "train", "--data=a.npz", "--seed=0", "--out=run")
    accuracy = exact_of("run")["test_accuracy"]
    assert accuracy > 0.97
    assert (jaxdp.load_run("run").predict(x[6000:]) == y[6000:]).mean() == pytest.approx(accuracy)


@pytest.mark.parametrize("is_declared", [False, True])
def test_ids_give_members_away_only_if_a_schema_makes_them_a_feature(capsys, is_declared):
    for file, seed in ("train.csv", 0), ("test.csv", 1):
        people = np.arange(300) // 3
        x, died = ward(300, seed)[0], np.random.default_rng(seed).random(100) < 0.5
        ids = [f"P{100 * seed + person}" for person in people]
        write(file, zip(ids, *x.T, died[people], strict=True), ["who", *NAMES])
    Path("s.json").write_text(json.dumps({"who": "category"} if is_declared else {"ph": "number"}))
    data = "--data=train.csv", "--test_data=test.csv", "--label=died", "--schema=s.json"
    flags = "--num_shadows=4", "--epochs=40", "--seed=0", "--out=run"
    attacks = result_of(capsys, "defend", *data, *flags)["attacks"]
    found = max(row["auc"]["value"] for row in attacks if row["members"] == "all")
    assert found > 0.7 if is_declared else found < 0.6


@pytest.mark.parametrize("flag", ["--epsilon=8", "--mechanism=none"])
def test_a_run_reads_one_row_as_it_read_its_table_and_answers_in_kind(capsys, flag):
    random = np.random.default_rng(0)
    days, months = random.integers(1, 29, 3000), random.integers(1, 13, 3000)
    rows = [
        (f"{day:02}/{month:02}/2022", f"{50 + day},5", int(month > 6))
        for day, month in zip(days, months, strict=True)
    ]
    write("a.csv", rows, ["seen", "weight", "late"], delimiter=";")
    result_of(capsys, "train", "--data=a.csv", "--label=late", flag, "--seed=0", "--out=run")
    run = jaxdp.load_run("run")
    written = run.predict_proba({"seen": "03/10/2022", "weight": "60,125"})
    assert written == pytest.approx(run.predict_proba({"seen": "2022-10-03", "weight": 60.125}))
    assert run.classes == [0, 1]
    assert run.predict({"seen": ["03/10/2022", "10/03/2022"], "weight": [60, 60]}).tolist() == [
        1,
        0,
    ]


def test_a_count_is_not_taken_for_classes_and_a_draft_leaves_ids_out(capsys):
    random = np.random.default_rng(0)
    visits = random.geometric(0.2, 4000).clip(max=20)
    rows = zip(map("P{}".format, range(4000)), random.normal(size=4000), visits, strict=True)
    write("a.csv", rows, ["who", "x", "visits"])
    assert "--task" in error_of(capsys, "train", "--data=a.csv", "--label=visits", "--out=run")
    assert json.loads(Path("run/private/schema.json").read_text())["who"] == "ignore"
