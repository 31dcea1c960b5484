"""Follows extend.md on a copy of the package: one new file and one line for each part."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/how-to/extend.md").read_text()
RUN = (
    "import json, sys; from jaxdp.cli.main import main; sys.exit(max(map(main, "
    "json.loads(sys.argv[1]))))"
)


def follow(heading, folder, *later_commands):
    """Makes the section's two edits and runs its command, whose result.json it returns."""
    (section,) = (part for part in PAGE.split("\n## ") if part.startswith(heading))
    file, registry = re.findall(r"`(jaxdp/\S+\.py)`:\n", section)
    code, line, command = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    shutil.copytree(ROOT / "jaxdp", folder / "jaxdp")
    (folder / file).write_text(code)
    (folder / registry).write_text(
        (folder / registry).read_text().replace("    },\n", f"{line}    }},\n")
    )
    commands = [
        [*shlex.split(command)[1:], "--out=run", "--seed=0"],
        *map(shlex.split, later_commands),
    ]
    subprocess.run([sys.executable, "-c", RUN, json.dumps(commands)], cwd=folder, check=True)
    return json.loads((folder / "run/result.json").read_text())


@pytest.mark.slow
def test_the_pages_mechanism_trains_under_dp_sgds_guarantee(tmp_path):
    result = follow("A mechanism", tmp_path, "epsilon --verify=run")
    assert result["settings"]["mechanism"] == "signs"
    assert 2.9 < result["privacy"]["epsilon"] <= 3
    assert result["test_accuracy"] > 0.7


@pytest.mark.slow
def test_the_pages_task_ignores_wild_labels_and_names_its_own_column(tmp_path):
    random = np.random.default_rng(0)
    is_large = random.random(8000) < 0.5
    prices = (
        np.where(is_large, 300, 100) + random.normal(size=8000) + 400 * (random.random(8000) < 0.2)
    )
    rows = (
        f"{'large' if large else 'small'},{price:.2f}"
        for large, price in zip(is_large, prices, strict=True)
    )
    (tmp_path / "houses.csv").write_text("\n".join(["size,price", *rows]))
    (tmp_path / "new.csv").write_text("size\nsmall\nlarge\n")
    follow("A task", tmp_path, "predict --run=run --data=new.csv --out=medians.csv")
    found = np.genfromtxt(tmp_path / "medians.csv", delimiter=",", names=True)
    np.testing.assert_allclose(found["median"], [100, 300], atol=15)  # the means are 180 and 380


@pytest.mark.slow
def test_the_pages_model_trains_at_its_own_defaults(tmp_path):
    result = follow("A model", tmp_path)
    assert (result["settings"]["epochs"], result["settings"]["learning_rate"]) == (20, 2.0)
    assert result["test_accuracy"] > 0.7
