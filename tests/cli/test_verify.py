import json
import math
import shutil
from pathlib import Path

import pytest
from scipy import stats

from jaxdp.cli.main import main
from tests.cli.calls import QUICK, error_of, result_of

SHORT = ["train", "--epochs=2"]
RUNS = {
    "schedules": [*SHORT, "--noise_multiplier=2", "--noise_schedule=1,0.5", "--whiten"],
    "correlated": [*SHORT, "--noise_multiplier=2", "--mechanism=dpftrl", "--bands=2"],
    "filter": [*SHORT, "--noise_decay=0.8", "--validation_size=100", "--whiten"],
    "search": [
        *SHORT,
        "--tune=batch_size=300,600",
        "--mean_runs=1.1",
        "--validation_size=100",
        "--sampling=shuffle",
    ],
    "central": ["federate", "--rounds=2", "--noise_multiplier=2"],
    "distributed": [
        "federate",
        "--rounds=2",
        "--noise_multiplier=2",
        "--protection=distributed",
        "--cohort_size=10",
    ],
}


def edit(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


@pytest.mark.slow
@pytest.mark.parametrize("kind", RUNS)
def test_each_kind_of_ledger_gives_the_stated_epsilon_again(capsys, kind):
    stated = result_of(capsys, *RUNS[kind], "--out=r")["privacy"]
    again = result_of(capsys, "epsilon", "--verify=r")
    assert {name: again[name] for name in stated} == stated


def test_the_statement_has_the_closed_forms_risk_and_an_edit_is_caught(capsys):
    result_of(capsys, "train", *QUICK, "--epochs=4", "--noise_multiplier=2", "--out=r")  # so μ = 1
    tpr = result_of(capsys, "epsilon", "--verify=r")["best_attack"]["tpr"]
    assert tpr == pytest.approx(stats.norm.cdf(stats.norm.ppf(0.01) + 1), rel=1e-3)
    assert "| 1% of non-members | 9.24% of members |" in Path("r/privacy.md").read_text("utf-8")

    edit("r/result.json", lambda result: result["privacy"].update(epsilon=4))
    assert main(["epsilon", "--verify=r"]) == 1
    assert (
        "NOT VERIFIED. By the ledger, epsilon is stated as 4, and is 4.377"
        in capsys.readouterr().out
    )
    edit("r/result.json", lambda result: result["privacy"].update(epsilon=5, unit="user"))
    assert main(["epsilon", "--verify=r"]) == 1
    assert "By the ledger, unit is stated as user, and is example." in capsys.readouterr().out
    edit("r/ledger.json", lambda ledger: ledger.pop("steps"))
    assert "damaged ledger" in error_of(capsys, "epsilon", "--verify=r")
    edit("r/result.json", lambda result: result.update(format_version=4))
    assert "Upgrade" in error_of(capsys, "epsilon", "--verify=r")


def test_a_run_of_format_1_is_verified_with_the_delta_that_its_noise_gave(capsys):
    shutil.copytree(Path(__file__).parents[1] / "stored/1/run", "r")
    secure = result_of(capsys, "epsilon", "--verify=r")
    edit("r/result.json", lambda result: result["settings"].update(secure=False))
    usual = result_of(capsys, "epsilon", "--verify=r")
    # In 8 steps at a rate of 0.25, an example shifts a pair of normals by 0.5, and past a radius of
    # 6.66.
    assert (
        usual["delta"]
        > 1e-5 + 2 * stats.ncx2.sf(64 * math.log(2), 2, 0.25)
        > secure["delta"]
        > 1e-5
    )
    assert "ends at 6.7" in usual["generator"]
    Path("r/weights.safetensors").unlink()
    assert "add to δ" in result_of(capsys, "epsilon", "--verify=r")["not_covered"][-1]
