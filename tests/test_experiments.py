import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.experiment

EXPERIMENTS = Path(__file__).parent.parent / "experiments"
# The step benchmark has to run on an image that lacks these.
WITHOUT_ACCOUNTING = (
    "import runpy, sys, os; sys.modules.update(dp_accounting=None, tensorflow_datasets=None, jax_privacy=None);"
    "sys.argv.pop(0); sys.path.insert(0, os.path.dirname(sys.argv[0]));"
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def smoke(tmp_path, *command):
    subprocess.run([sys.executable, *command, "--size=smoke", f"--out={tmp_path}"], check=True)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".md", ".png"]
    return json.loads(next(tmp_path.glob("*.json")).read_text())["rows"]


def test_the_step_benchmark_checks_and_times_its_contenders(tmp_path):
    rows = smoke(tmp_path, "-c", WITHOUT_ACCOUNTING, EXPERIMENTS / "benchmarks/step.py")
    ours = [row for row in rows if row["contender"] == "jaxdp"]
    assert [row["workload"] for row in ours] == ["mlp", "cnn", "deep_cnn", "gpt"]
    assert all(row["clipped_sum_error"] < 1e-4 for row in ours)


@pytest.mark.parametrize(
    ("script", "column"),
    [
        ("accuracy.py", "test_accuracy"),
        ("tune_defaults.py", "validation_accuracy"),
        ("benchmarks/trainer.py", "loop_share"),
    ],
)
def test_an_experiment_writes_its_results(tmp_path, script, column):
    (row,) = smoke(tmp_path, EXPERIMENTS / script)
    assert row[column] > 0
