"""Runs each GNQ experiment at its smoke size, in this process so that they share their imports."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from absl import flags

from jaxdp.reports.experiment import over_seeds


@pytest.mark.experiment
@pytest.mark.parametrize(
    ("script", "column", "low", "high"),
    [
        ("regression", "worst_error_of_totals", 0, 1e-3),
        ("correlation", "spearman_lira", -1, 1),
        ("variants", "spearman_lira", -1, 1),
        ("resolution", "spearman_lira", -1, 1),
        ("defence", "test_accuracy", 20, 100),
        ("conditions", "auc_after", 0.2, 0.8),
        ("cost", "seconds", 0, np.inf),
    ],
)
def test_an_experiment_writes_its_results(tmp_path, monkeypatch, script, column, low, high):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "experiments/gnq")
    experiment = importlib.import_module(script)
    flags.FLAGS([script, "--size=smoke", f"--out={tmp_path}"])
    experiment.main()
    assert {path.suffix for path in tmp_path.glob(f"gnq_{script}.*")} == {".json", ".md", ".png"}
    cells = [row[column] for row in json.loads((tmp_path / f"gnq_{script}.json").read_text())["rows"] if column in row]
    assert {len(cell["by_seed"]) for cell in cells} == {2}
    assert all(low < cell["mean"] < high for cell in cells)


def test_seeds_merge_into_a_t_interval():
    (row,) = over_seeds([{"name": "a", "value": value} for value in (1, 2, 3, 4, 5)], "name")
    assert (row["value"]["mean"], row["value"]["radius"]) == pytest.approx((3, 2.776 * 0.7071), rel=1e-3)
