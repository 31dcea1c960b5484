"""Runs experiments at their smoke size, in this process so that they share their imports."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from absl import flags


@pytest.mark.experiment
@pytest.mark.parametrize(
    ("script", "result", "column", "low", "high"),
    [
        ("language/compare", "language_range", "perplexity", 10, 400),
        ("language/pretrained", "language_pretrained", "perplexity", 10, 400),
        ("language/blocks", "language_blocks", "cosine", -0.5, 0.9),
        ("language/sorting", "language_sorting", "candidates", 3, 5),
        ("language/extraction", "language_extraction", "tokens_matched", -0.01, 0.9),
        ("language/knowledge", "language_knowledge", "auc_of_false", 0.1, 0.9),
        pytest.param("audits/command", "audit_command_table", "lower_bound", -0.01, 1, marks=pytest.mark.long),
        ("audits/power", "audit_power", "median_lower_bound", 0.7, 6),
        ("benchmarks/language_step", "language_step", "peak_mib", 1, np.inf),
        ("benchmarks/federated_round", "federated_round", "ratio", 0, np.inf),
        ("benchmarks/clip_rules", "clip_rules", "ratio_to_flat", 0, np.inf),
        ("benchmarks/secure", "secure_step", "ratio_to_secure", 0, np.inf),
        ("benchmarks/short_rows", "short_rows", "tokens_a_step", 100, 3000),
        ("benchmarks/table_load", "table_load", "seconds", 0, np.inf),
        ("tabular", "tabular", "percent", 70, 100),
        ("benchmarks/scanned", "scanned_compile", "seconds", 0, np.inf),
        ("benchmarks/streaming", "streaming", "most_host_mib", 1, np.inf),
        ("mechanisms/contest", "mechanisms_clipping", "test_accuracy", 50, 100),
        ("mechanisms/expected_error", "mechanisms_error", "ratio_to_dpsgd", 0.3, 3),
        ("mechanisms/records", "records_scatternet_digits", "test_accuracy", 50, 100),
        ("mechanisms/synthetic", "synthetic", "accuracy", 20, 100),
        ("mechanisms/tuning", "tuning", "test_accuracy", 20, 100),
        ("audits/adversaries", "audit_adversaries", "tpr_at_1%", 1, 35),
        ("federated/defaults", "federated_defaults", "validation_accuracy", 30, 100),
        ("federated/utility", "federated_utility", "test_accuracy", 50, 100),
        ("federated/membership", "federated_membership", "tpr_at_10%", 0.4, 0.85),
        ("federated/convex", "federated_convex", "test_accuracy", 30, 100),
        ("federated/keyboard", "federated_keyboard", "user_by_server", 0.999, 1.001),
        ("federated/population", "federated_property", "auc", 0.7, 1.001),
    ],
)
def test_an_experiment_writes_its_results(tmp_path, monkeypatch, script, result, column, low, high):
    path = Path(__file__).parent.parent / "experiments" / script
    monkeypatch.syspath_prepend(path.parent)
    experiment = importlib.import_module(path.name)
    flags.FLAGS([script, "--size=smoke", f"--out={tmp_path}"])
    experiment.main()
    cells = [row[column] for row in json.loads((tmp_path / f"{result}.json").read_text())["rows"] if column in row]
    assert cells
    assert all(low < (cell["mean"] if isinstance(cell, dict) else cell) < high for cell in cells)
