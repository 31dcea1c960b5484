import json

import numpy as np
import pytest

from jaxdp.cli.main import main
from tests.data.tables import write

NAME = '<img src=x onerror="document.title=1">{{7*7}}'


@pytest.mark.parametrize("label", ["sick", "dose"])
def test_a_run_has_its_figures_its_groups_and_its_guarantee_on_one_page(view, tmp_path, label):
    random = np.random.default_rng(0)
    x, sites = random.normal(size=6000).round(3), random.choice([NAME, "west"], 6000)
    y = (x > 1) if label == "sick" else (x + random.normal(size=6000)).round(3)
    data = write(tmp_path / "a.csv", zip(x, sites, y, strict=True), ["x", "site", label])
    flags = f"--label={label}", "--group=site", "--epochs=4", "--seed=0"
    assert main(["train", f"--data={data}", *flags, f"--out={tmp_path / 'run'}"]) == 0
    result = json.loads((tmp_path / "run/result.json").read_text())
    text = view(tmp_path / "run/report.html").locator("body").inner_text()
    for figures in result, result["groups"][NAME], result["groups"]["west"]:
        shown = (
            f"{figures['test_accuracy']:.1%}" if label == "sick" else f"{figures['test_r2']:.3f}"
        )
        assert shown in text
    assert NAME in text
    assert "ε" in text
