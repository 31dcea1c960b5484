"""Who can read what a command writes, and what is left when it is stopped."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jaxdp.cli.main import main
from tests.cli.calls import QUICK, error_of, result_of, stop_before_the_last_rename

TRAIN = ["train", *QUICK[:2], "--epochs=1"]


def staged():
    subprocess.run(["git", "init", "--quiet"], check=True)
    listed = subprocess.run(
        ["git", "add", "--dry-run", "."], check=True, capture_output=True, text=True
    ).stdout
    return {line.removeprefix("add '").removesuffix("'") for line in listed.splitlines()}


def others_can_read(path):
    return bool(Path(path).stat().st_mode & 0o077)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_and_other_accounts_get_only_what_a_guarantee_covers(capsys):
    result_of(capsys, *TRAIN, "--checkpoint_every=2", "--out=covered")
    result_of(capsys, "train", "--mechanism=none", "--epochs=1", "--out=plain")
    result_of(capsys, "score", "--epochs=1", "--out=scores")
    assert staged() == {str(path) for path in Path("covered").iterdir() if path.is_file()}
    result_of(capsys, "predict", "--run=covered", "--out=predictions.csv")
    assert others_can_read("covered")
    assert not any(map(others_can_read, ["covered/private", "plain", "scores", "predictions.csv"]))
    assert not Path("covered/private/checkpoints").exists()


@pytest.mark.parametrize(
    "flags", [[], ["--checkpoint_every=100"]], ids=["from the start", "from a checkpoint"]
)
def test_the_same_command_finishes_a_run_whose_last_write_failed(capsys, flags):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, hard))
    try:
        assert main([*TRAIN, *flags, "--out=r"]) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert "Traceback" not in capsys.readouterr().err
    assert os.listdir("r") == ["private"]
    assert result_of(capsys, *TRAIN, *flags, "--out=r")["privacy"]
    assert result_of(capsys, "predict", "--run=r")["index"]
    assert "already exists" in error_of(capsys, *TRAIN, *flags, "--out=r")


def test_a_run_that_is_stopped_between_two_renames_is_finished_and_not_trained_again(
    capsys, monkeypatch
):
    stop_before_the_last_rename(monkeypatch, [*TRAIN, "--out=r"])
    weights = Path("r/weights.safetensors").read_bytes()
    capsys.readouterr()
    assert result_of(capsys, *TRAIN, "--resume", "--out=r")["privacy"]
    assert Path("r/weights.safetensors").read_bytes() == weights


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_the_same_command_starts_again_after_a_kill_before_any_checkpoint(capsys, stop):
    with subprocess.Popen(
        [sys.executable, "-m", "jaxdp", *TRAIN, "--out=r"], stderr=subprocess.DEVNULL
    ) as process:
        while not Path("r/private/lock").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(stop)
    assert process.returncode != 0
    assert result_of(capsys, *TRAIN, "--out=r")["privacy"]
