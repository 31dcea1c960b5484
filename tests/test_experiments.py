import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.experiment

EXPERIMENTS = Path(__file__).parent.parent / "experiments"


def without(*packages):
    """The arguments of a Python that runs a script, and lacks these."""
    return "-c", (
        f"import runpy, sys, os; sys.modules.update(dict.fromkeys({packages}));"
        "sys.argv.pop(0); sys.path.insert(0, os.path.dirname(sys.argv[0]));"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )


def smoke(tmp_path, *command):
    subprocess.run([sys.executable, *command, "--size=smoke", f"--out={tmp_path}"], check=True)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".md", ".png"]
    return json.loads(next(tmp_path.glob("*.json")).read_text())["rows"]


@pytest.mark.parametrize("workload", ["cnn", pytest.param("gpt", marks=pytest.mark.slow)])
def test_the_step_benchmark_checks_and_times_its_contenders(tmp_path, workload):
    script = EXPERIMENTS / "benchmarks/step.py"
    rows = smoke(tmp_path, *without("jax_privacy"), script, f"--workloads={workload}")
    ours = [row for row in rows if row["contender"] == "jaxdp"]
    assert [row["workload"] for row in ours] == [workload]
    assert all(row["clipped_sum_error"] < 1e-4 for row in ours)


def test_the_accelerator_check_needs_only_jax_flax_and_optax(tmp_path):
    others = (
        "cryptography dp_accounting huggingface_hub jinja2 matplotlib safetensors skimage "
        "sklearn tokenizers tqdm"
    )
    script = EXPERIMENTS / "benchmarks/accelerator.py"
    subprocess.run(
        [sys.executable, *without(*others.split()), script, "--size=smoke", f"--out={tmp_path}"],
        check=True,
    )
    checks, steps = (
        json.loads(path.read_text())["rows"] for path in sorted(tmp_path.glob("*.json"))
    )
    assert {row["passed"] for row in checks} == {True}
    assert [row["clipped_sum_error"] < 1e-4 for row in steps if row["contender"] == "jaxdp"] == [
        True
    ]


@pytest.mark.parametrize(
    ("script", "column", "low", "high"),
    [
        ("accuracy.py", "test_accuracy", 50, 100),
        ("tune_defaults.py", "validation_accuracy", 20, 100),
        ("benchmarks/trainer.py", "steps", 15, 17),  # four epochs of four batches
        ("../probes/kept_norm.py", "least_percent", 99, 100),
        ("benchmarks/large_step.py", "memory_ratio", 0.9, 1.6),
        ("benchmarks/exchange.py", "exchanged_bytes", 52_007, 52_100),  # the weights have 52,008
        ("benchmarks/llama_memory.py", "computed_gib_a_device", 0.02, 0.3),
    ],
)
def test_an_experiments_figures_are_in_range(tmp_path, script, column, low, high):
    figures = [row[column] for row in smoke(tmp_path, EXPERIMENTS / script)]
    assert low < min(figures) <= max(figures) < high
