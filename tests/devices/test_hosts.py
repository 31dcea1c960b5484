"""Two real processes over loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxdp.cli.main import main
from tests.brute_force import flat

pytestmark = pytest.mark.slow

TRAIN = ["train", "--model=mlp", "--batch_size=144", "--seed=0"]


@pytest.fixture
def start(tmp_path):
    """Starts two processes, each with `{place}` and `{index}` in its arguments filled in."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{probe.getsockname()[1]}"
    started = []

    def both(*arguments):
        environment = os.environ | {
            "JAX_NUM_CPU_DEVICES": "2",
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        for index in range(2):
            command = [
                sys.executable,
                *(word.format(place=place, index=index) for word in arguments),
            ]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes))
        return started[-2:]

    yield both
    for process in started:
        process.kill()
        process.communicate()


def command(*arguments):
    return (
        "-m",
        "jaxdp",
        *arguments,
        "--coordinator={place}",
        "--num_processes=2",
        "--process_id={index}",
    )


def test_two_processes_train_the_same_model_and_one_writes_it(start, tmp_path):
    processes = start(*command(*TRAIN, "--epochs=1", "--mesh=fsdp", "--out=run{index}"))
    assert main([*TRAIN, "--epochs=1", f"--out={tmp_path / 'alone'}"]) == 0
    for process in processes:
        assert (process.communicate(timeout=200)[1], process.returncode)[1] == 0
    alone, spread = (load_file(tmp_path / out / "weights.safetensors") for out in ("alone", "run0"))
    np.testing.assert_allclose(flat(spread), flat(alone), rtol=0, atol=1e-5)
    alone, spread = (
        json.loads((tmp_path / out / "result.json").read_text()) for out in ("alone", "run0")
    )
    assert (spread["privacy"], spread["privacy"]["steps"], spread["mesh"]) == (
        alone["privacy"],
        10,
        {"fsdp": 4},
    )
    assert not (tmp_path / "run1").exists()


@pytest.mark.slow
def test_two_processes_resume_from_their_checkpoint(start, tmp_path):
    # A finished run would delete its checkpoints.
    keeping = (
        "from unittest import mock; "
        "mock.patch('jaxdp.reports.folders.shutil').start(); import runpy; "
    )
    keeping += "runpy.run_module('jaxdp', run_name='__main__')"

    def train(*flags):
        for process in start("-c", keeping, *command("train", "--mesh=fsdp", *flags)[2:]):
            errors = process.communicate(timeout=200)[1]
            assert process.returncode == 0, errors

    train("--model=mlp", "--batch_size=144", "--epochs=1", "--checkpoint_every=4", "--out=whole")
    earlier = min(
        (tmp_path / "whole/private/checkpoints").iterdir(), key=lambda path: int(path.name)
    )
    shutil.copytree(earlier, tmp_path / "broken/private/checkpoints" / earlier.name)
    train("--resume", "--out=broken")
    whole, resumed = (
        load_file(tmp_path / out / "weights.safetensors") for out in ("whole", "broken")
    )
    np.testing.assert_array_equal(flat(resumed), flat(whole))


@pytest.mark.slow
def test_the_library_agrees_on_one_secret_and_each_host_reads_its_share(start):
    from tests.devices import on_each_host

    processes = start(on_each_host.__file__, "{place}", "{index}")
    params, scores, *_ = on_each_host.train(key=0)
    first, second = (
        json.loads(process.communicate(timeout=200)[0].splitlines()[-1]) for process in processes
    )
    np.testing.assert_allclose(first["seeded"][0], params, rtol=0, atol=1e-5)
    np.testing.assert_allclose(first["seeded"][1], scores, rtol=1e-3)
    assert first["secret"][:2] == second["secret"][:2] != first["seeded"][:2]
    reads = np.bincount(first["secret"][2] + second["secret"][2], minlength=on_each_host.N)
    # Row 0 also gives an empty share its shape.
    np.testing.assert_array_equal(reads[1:], first["secret"][3][1:])
    assert 0 < len(second["secret"][2]) < len(first["secret"][2])
    assert ["no mesh" in first["refused"][0], "different plans" in first["refused"][1]] == [
        True,
        True,
    ]


@pytest.mark.slow
def test_processes_with_different_flags_are_refused(start):
    for process in start(*command("train", "--epsilon=1{index}")):
        assert "different flags" in process.communicate(timeout=200)[1]
        assert process.returncode == 2


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_process_ends_the_job_with_an_error(start, tmp_path, victim):
    processes = start(*command(*TRAIN, "--epochs=10000", "--mechanism=none", "--out=run"))
    while "step" not in (
        seen := os.read(processes[0].stderr.fileno(), 4096).decode(errors="replace")
    ):
        assert seen
    processes[victim].kill()
    errors = processes[1 - victim].communicate(timeout=120)[1]
    assert processes[1 - victim].returncode != 0
    assert "Traceback" not in errors
    assert not (tmp_path / "run/result.json").exists()
