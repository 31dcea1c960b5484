"""Who can read what `jaxdp federate` writes, and what is left when it is stopped."""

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
from jaxdp.transforms import keys
from tests.cli.calls import error_of, result_of, stop_before_the_last_rename
from tests.cli.test_folders import others_can_read, staged

SHORT = "federate", "--rounds=1", "--num_clients=4", "--noise_multiplier=2"
RUN = *SHORT, "--sampling=shuffle", "--out=r"
MODES = {
    "central": ["--sampling=shuffle"],
    "distributed": ["--protection=distributed", "--cohort_size=4"],
    "local_example": ["--protection=local_example", "--batch_size=400"],
    "local_user": ["--protection=local_user"],
    "asynchronous": ["--asynchronous", "--batch_size=400"],
}


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_and_other_accounts_get_only_what_one_guarantee_covers(capsys):
    result_of(capsys, *RUN)
    result_of(capsys, *SHORT, "--protection=none,local_user", "--out=several")
    published = "ledger.json", "privacy.md", "report.html", "result.json", "weights.safetensors"
    assert staged() == {f"r/{name}" for name in published}
    assert [others_can_read(path) for path in ("r", "r/private", "several")] == [True, False, False]


@pytest.mark.parametrize(
    "mode",
    [pytest.param(mode, marks=[pytest.mark.slow] * (mode != "distributed")) for mode in MODES],
)
def test_a_run_is_secure_by_default_and_keeps_no_key(capsys, monkeypatch, mode):
    derive, drawn = keys._derived, []

    def recording(secret, stream):
        drawn.extend([secret.material, derive(secret, stream).tobytes()])
        return derive(secret, stream)

    monkeypatch.setattr(keys, "_derived", recording)
    result = result_of(capsys, *SHORT, *MODES[mode], "--private_evaluation", "--out=r")
    assert result["privacy"]["generator"].endswith("ChaCha20, under 256-bit keys")
    assert {len(key) for key in drawn} == {32}
    assert sorted(os.listdir("r/private")) == [".gitignore", "training.json"]
    kept = b"".join(path.read_bytes() for path in Path("r").rglob("*") if path.is_file())
    spellings = [
        (key[:8], key[:8].hex().encode(), b"%d" % int.from_bytes(key[:4], "little"))
        for key in drawn
    ]
    assert not [one for key in spellings for one in key if len(one) > 7 and one in kept]

    result_of(capsys, *SHORT, *MODES[mode], "--out=again")
    assert (
        Path("r/weights.safetensors").read_bytes() != Path("again/weights.safetensors").read_bytes()
    )


def test_the_same_command_finishes_a_run_whose_last_write_failed(capsys):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, hard))
    try:
        assert main([*RUN, "--model=mlp"]) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert "Traceback" not in capsys.readouterr().err
    assert os.listdir("r") == ["private"]
    assert result_of(capsys, *RUN, "--model=mlp")["privacy"]
    assert result_of(capsys, "predict", "--run=r")["index"]
    assert "already exists" in error_of(capsys, *RUN, "--model=mlp")


def test_the_same_command_finishes_a_run_that_was_stopped_between_two_renames(capsys, monkeypatch):
    stop_before_the_last_rename(monkeypatch, RUN)
    weights = Path("r/weights.safetensors").read_bytes()
    shutil.copytree("r", "other")
    capsys.readouterr()
    assert result_of(capsys, *RUN)["privacy"]
    assert Path("r/weights.safetensors").read_bytes() == weights  # or its ε would be spent twice
    assert "already exists" in error_of(capsys, *RUN, "--rounds=2", "--out=other")


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_the_same_command_starts_again_after_a_kill(capsys, stop):
    with subprocess.Popen(
        [sys.executable, "-m", "jaxdp", *RUN], stderr=subprocess.DEVNULL
    ) as process:
        while not Path("r/private/lock").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(stop)
    assert process.returncode != 0
    assert result_of(capsys, *RUN)["privacy"]
