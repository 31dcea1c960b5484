import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from jaxdp.errors import InputError

GUARANTEE = {"epsilon": 2.00001, "delta": 1e-5, "unit": "example", "neighbouring": "add_or_remove"}


def grid(*arguments, **settings):
    from grid import Grid

    return Grid(*arguments, **settings)


def finish(job, **result):
    job.marker.parent.mkdir(parents=True)
    job.marker.write_text(json.dumps(result))


@pytest.mark.slow
def test_a_sweep_survives_a_failed_run_and_then_makes_only_that_one_again(launch):
    x = np.random.default_rng(0).normal(size=(200, 4))
    np.savez("my $data.npz", x_train=x, y_train=x[:, 0] > 0, x_test=-x, y_test=x[:, 0] < 0)
    sweep = (
        "--vary=DATA=later.npz, my $data.npz,",
        "--seeds=1",
        "--out=out",
        "--parallel=2",
        "--",
        "train",
        "--epochs=2",
        "--num_classes=2",
    )
    first = launch("sweep", *sweep)
    assert (first.returncode, first.stderr.count("FAILED"), "Traceback" in first.stderr) == (
        1,
        1,
        False,
    )
    assert "| my $data.npz | 1 | 3" in first.stdout
    (kept,) = Path("out").rglob("result.json")
    made = kept.stat().st_mtime_ns

    Path("later.npz").write_bytes(Path("my $data.npz").read_bytes())
    second = launch("sweep", *sweep)
    assert (second.returncode, "Running 1 of 2" in second.stderr, kept.stat().st_mtime_ns) == (
        0,
        True,
        made,
    )
    rows = json.loads(Path("out/sweep.json").read_text())["rows"]
    assert [row["test_accuracy"]["mean"] for row in rows] == [
        json.loads(kept.read_text())["test_accuracy"]
    ] * 2


def test_a_dry_run_shows_each_job_and_writes_nothing(launch):
    shown = launch(
        "sweep", '--vary=augment="shift,flip", flip', "--seeds=2", "--dry_run", "--", "train"
    ).stdout
    commands = [shlex.split(line)[3:6] for line in shown.splitlines()[1::2]]
    assert commands == [
        ["train", f"--augment={one}", f"--seed={n}"]
        for one in ("shift,flip", "flip")
        for n in (0, 1)
    ]
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_slurm_starts_a_process_for_each_gpu_of_several_nodes(launch, monkeypatch):
    for name in ("sbatch", "srun"):  # these keep the script and refuse it
        Path(name).write_text('#!/bin/sh\ncp "$1" submitted.sh\nexit 1\n')
        Path(name).chmod(0o700)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    cluster = "--cluster=slurm", "--nodes=2", "--gpus_per_node=4", "--seeds=1"
    assert "Slurm refused" in launch("sweep", *cluster, "--", "train").stderr
    assert "#SBATCH --ntasks-per-node=4" in Path("submitted.sh").read_text()
    assert (
        "Give --tasks_per_node=4"
        in launch("sweep", *cluster, "--tasks_per_node=1", "--", "train").stderr
    )


def test_the_table_has_means_and_intervals_of_the_finished_runs_and_rounds_epsilon_up():
    sweep = grid(["train"], {"data": ["<b>$\\x$|", "unfinished"]}, seeds=4)
    for job, accuracy in zip(sweep.jobs(Path()), (0.1, 0.2, 0.3), strict=False):
        finish(job, test_accuracy=accuracy, privacy=GUARANTEE)
    table = sweep.gather(Path())
    assert (
        "| \\<b>$\\\\x$\\| | 3 | 2.001 | 1e-05 | example | add_or_remove | 0.200 ± 0.248 |" in table
    )
    assert ("unfinished" in table, "None covers the choice" in table) == (False, True)
    assert Path("sweep.png").stat().st_size


def test_a_metric_names_a_nested_figure():
    attacks = [
        {"attack": name, "model": "after", "auc": auc}
        for name, auc in (("LiRA", 0.75), ("RMIA", 0.5))
    ]
    finish(grid(["defend"], seeds=1).jobs(Path())[0], attacks=attacks)
    assert "0.750 | 0.500" in grid(
        ["defend"], metrics=["attacks.LiRA+after.auc", "attacks.-1.auc"]
    ).gather(Path())
    with pytest.raises(InputError, match="not a number"):
        grid(["defend"], metrics=["attacks.after.auc"]).gather(Path())


def test_a_result_is_reused_only_for_the_same_flags_and_a_broken_run_is_kept():
    def marker(*arguments):
        return grid(["train", *arguments], seeds=1).jobs(Path())[0].marker

    Path("flags").write_text("--epochs=2\n")
    first = marker("--epochs=2", "--model=mlp")
    assert (
        first
        == marker("--model", "mlp", "--epochs=2.0")
        == marker("--model=mlp", "--flagfile=flags")
    )
    assert first != marker("--epochs=3", "--model=mlp")
    first.parent.mkdir(parents=True)
    assert marker("--epochs=2", "--model=mlp").parent == first.parent.with_name("2")


@pytest.mark.parametrize(
    ("arguments", "varied", "message"),
    [
        (["train"], {"epsilom": ["1"]}, "Use --epsilon"),
        (["train"], {"epochs": ["1", "two"]}, "two"),
        (["train", "--epochs=1"], {"epochs": ["2"]}, "both given and varied"),
        (["train", "--seed=1"], {}, "Use --seeds"),
        (["epsilon"], {}, "a command that trains"),
        (["trian"], {}, "not a command"),
        (["train"], dict.fromkeys("abcdefghij", "0123456789"), "past the limit"),
    ],
)
def test_a_mistake_is_found_before_any_job_starts(arguments, varied, message):
    with pytest.raises(InputError, match=message):
        grid(arguments, varied).jobs(Path())
