"""From a user's table and model to predictions, through the commands."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxdp.cli.main import main
from tests.cli.calls import QUICK, error_of, exact_of, result_of
from tests.data.tables import NAMES, people, prices, write

MODELS = """
import flax.linen as nn, jax, jax.numpy as jnp
from flax import nnx

class Linen(nn.Module):
    num_classes: int
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.5, deterministic=False)(x.reshape(x.shape[0], -1))
        return nn.Dense(self.num_classes)(x)

def in_nnx(input_shape, num_classes, rngs):
    linear = nnx.Linear(input_shape[0], num_classes, rngs=rngs)
    return nnx.Sequential(linear, nnx.Dropout(0.5, rngs=rngs))

def plain(input_shape, num_classes):
    first = [jnp.zeros((*input_shape, num_classes)), jnp.ones(())]
    return first, lambda params, x: x @ params[0] * params[1]

def too_wide():
    return nn.Dense(7)

def normed():
    return nn.BatchNorm(use_running_average=False)

def broken():
    return 1 / 0

def looping():
    is_small = lambda y: y.sum() < 99
    return jnp.ones(10), lambda w, x: jax.lax.while_loop(is_small, jnp.square, w * 2)[None]
"""


def predictions(capsys, *flags):
    return result_of(capsys, "predict", *flags)["prediction"]


def test_a_table_trains_predicts_new_rows_and_leaks_nothing_outside_private(capsys):
    rows, new = people(600), people(30, seed=1)
    assert (
        main(
            [
                "train",
                f"--data={write('a.csv', rows + rows[:40])}",
                *QUICK,
                "--seed=987654321",
                "--tensorboard",
            ]
        )
        == 0
    )
    notes, (folder,) = capsys.readouterr().err, Path("runs").iterdir()
    assert all(
        part in notes for part in ("exact duplicates", "--drop_duplicates", "the exact test")
    )
    result = json.loads((folder / "result.json").read_text())
    # Shuffled epochs need the true count.
    assert result["treated_as_public"] == ["the number of training examples"]
    assert "fails against anyone who knows" in (folder / "privacy.md").read_text("utf-8")
    public = b"".join(
        x.read_bytes() for x in folder.rglob("*") if x.is_file() and "private" not in x.parts
    )
    assert [
        word
        for word in (b"987654321", b"Paris", b"income", b"train/loss", b"test/accuracy")
        if word in public
    ] == [b"test/accuracy"]
    assert b"train/loss" in next((folder / "private/tensorboard").iterdir()).read_bytes()

    unlabelled = write("new.csv", [row[3::-1] for row in new], NAMES[3::-1], delimiter=";")
    assert predictions(capsys, f"--data={unlabelled}") == [row[-1] for row in new]
    assert "no column 'age'" in error_of(
        capsys, "predict", f"--data={write('c.csv', new, ['years', *NAMES[1:]])}"
    )
    shutil.rmtree(folder / "private")  # as whoever is given the run has it
    assert predictions(capsys, f"--data={write('d.csv', new)}") == [row[-1] for row in new]


@pytest.mark.parametrize("flags", [["--noprivate_evaluation"], []])
def test_a_regression_finds_its_scale_within_the_budget(capsys, flags):
    data = write("a.csv", prices(4000), ["size", "price"])
    result = result_of(
        capsys, "train", f"--data={data}", "--sampling=shuffle", "--seed=0", "--out=r", *flags
    )
    assert result["privacy"]["statistics_noise"] > 0
    assert result["privacy"]["epsilon"] <= 3
    assert ("evaluation data" in result["privacy"]["not_covered"]) == bool(flags)
    exact = exact_of("r")
    assert exact["test_r2"] > 0.95
    assert 450 < exact["test_rmse"] < 1100
    assert abs(result["test_r2"] - exact["test_r2"]) <= 4 * (result["metric_noise"] or 0)
    found = predictions(capsys, "--run=r", f"--data={write('b.csv', [[50], [150]], ['size'])}")
    np.testing.assert_allclose(found, [-45_000, -35_000], atol=1000)


@pytest.mark.parametrize("name", ["Linen", "in_nnx", "plain"])
def test_the_users_model_trains_and_runs_again_only_when_it_is_named(capsys, name):
    Path("mine.py").write_text(MODELS)
    rows, model = people(600), f"--model=mine.py:{name}"
    result_of(capsys, "train", f"--data={write('a.csv', rows)}", model, *QUICK, "--out=runs/r")
    assert exact_of("runs/r")["test_accuracy"] == 1
    assert f"If you trust that file, give {model}" in error_of(capsys, "predict", "--data=a.csv")
    assert predictions(capsys, "--data=a.csv", model) == [row[-1] for row in rows]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("too_wide", "Make it give (1, 10)"),
        ("normed", "group norm"),
        ("broken", "line 27 with Zero"),
        ("looping", "differentiable"),
        ("x", "KeyError"),
    ],
)
def test_a_fault_in_the_users_model_is_told_in_one_line(capsys, name, message):
    Path("mine.py").write_text(MODELS)
    assert message in error_of(capsys, "train", f"--model=mine.py:{name}")


def test_cells_stay_text_in_every_report_and_csv(capsys):
    script, formula = "<script>alert(1)</script>", "=SUM(A1)"
    rows = [[n, (script, "$x^$")[n % 2], (formula, script + "$^$")[n % 2]] for n in range(80)]
    data = f"--data={write('a.csv', rows, ['n', script, formula])}"
    result_of(capsys, "score", data, "--header", f"--label={formula}", "--epochs=2", "--out=r")
    assert main(["predict", "--run=r", data, "--header", "--out=p.csv"]) == 0
    page = Path("r/report.html").read_text("utf-8")
    assert ("<script" in page, "&lt;script&gt;" in page) == (False, True)
    for name in "r/scores.csv", "p.csv":
        cells = {cell for row in csv.reader(Path(name).read_text().splitlines()) for cell in row}
        assert (f"'{formula}" in cells, formula in cells) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["defend", "--num_shadows=4", "--epochs=5"],
        [
            "federate",
            "--protection=central",
            "--noise_multiplier=0.5",
            "--rounds=30",
            "--schema=s.json",
        ],
        ["audit", "--num_canaries=400", "--noise_multiplier=0.5", "--epochs=30"],
        ["audit", "--canaries=input", "--num_canaries=10", "--mechanism=none"],
    ],
    ids=lambda command: command[0],
)
def test_every_command_takes_a_regression(capsys, command):
    Path("s.json").write_text('{"price": [-50000, -30000]}')
    result = result_of(
        capsys,
        *command,
        f"--data={write('a.csv', prices(1000), ['size', 'price'])}",
        "--seed=0",
        "--out=r",
    )
    assert exact_of("r").get("test_r2", result["test_r2"]) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--model=scatternet"], ["--features=public"]])
def test_predictions_repeat_the_runs_own_accuracy(capsys, flags):
    from jaxdp.data.sources import load

    digits = load("digits")
    np.savez(
        "a.npz",
        x_train=digits.train[0],
        y_train=digits.train[1],
        x_test=digits.held_out[0],
        y_test=digits.held_out[1],
    )
    result_of(capsys, "train", "--model=mlp", "--mechanism=none", "--epochs=1", "--out=public")
    result_of(capsys, "train", "--data=a.npz", "--num_classes=10", *flags, *QUICK, "--out=runs/r")
    accuracy = exact_of("runs/r")["test_accuracy"]
    assert np.mean(predictions(capsys, "--data=a.npz") == digits.held_out.labels) == pytest.approx(
        accuracy
    )


@pytest.mark.slow
def test_a_text_run_continues_prompts(capsys):
    Path("a.txt").write_text("red apples are sweet\ngreen limes taste sour\n" * 100)
    Path("b.txt").write_text("Green limes\nred\n")
    Path("c.txt").write_text("red apples are sweet green limes taste sour")
    result_of(
        capsys,
        "train",
        "--data=a.txt",
        "--test_data=c.txt",
        "--model=lstm",
        "--mechanism=none",
        "--max_length=6",
    )
    assert predictions(capsys, "--data=b.txt", "--num_tokens=5") == [
        "taste sour",
        "apples are sweet",
    ]


def test_no_loader_unpickles(capsys, monkeypatch):
    result_of(capsys, "train", *QUICK)
    np.savez(
        "a.npz", **dict.fromkeys(["x_train", "y_train", "x_test", "y_test"], np.array([print]))
    )
    np.save("a.npy", np.array([print]))
    monkeypatch.setattr(
        sys.modules["pickle"], "load", lambda *_, **__: pytest.fail("It unpickled.")
    )
    for command in (
        ["train", "--data=a.npz"],
        ["predict", "--data=a.npz"],
        ["predict", "--data=a.npy"],
    ):
        assert "allow_pickle=False" in error_of(capsys, *command)
