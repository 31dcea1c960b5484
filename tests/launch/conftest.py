import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def as_a_script_sees_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "launch")
    monkeypatch.syspath_prepend(ROOT / "experiments/benchmarks")


@pytest.fixture
def launch():
    def run(script, *arguments):
        command = [sys.executable, ROOT / "launch" / f"{script}.py", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    return run
