import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxdp.cli.main import COMMANDS, main
from jaxdp.data.sources import load
from tests.cli.calls import error_of, result_of
from tests.data.files import IDX_NAMES, write_idx, write_npz


def test_the_default_run_is_private_and_keeps_raw_statistics_apart(tmp_path, capsys):
    assert main(["train", "--seed=987654"]) == 0
    out, err = capsys.readouterr()
    assert "(3, 1e-05)-differential privacy" in out or "(2.999, 1e-05)-differential privacy" in out
    assert "ε ≤" in err
    (folder,) = (tmp_path / "runs").iterdir()
    files = {str(path.relative_to(folder)) for path in folder.rglob("*.*")}
    public = {
        "result.json",
        "weights.safetensors",
        "accuracy.png",
        "privacy.md",
        "ledger.json",
        "report.html",
    }
    assert files == {*public, "private/training.json", "private/.gitignore"}
    text = (folder / "result.json").read_text()
    assert not any(secret in text for secret in ("987654", "train_loss", "batch_sizes", "seconds"))
    result, private = json.loads(text), json.loads((folder / "private/training.json").read_text())
    assert result["format_version"] == private["format_version"] == 3
    assert result["test_accuracy"] > 0.9
    assert (private["seed"], len(private["train_loss"])) == (987654, result["privacy"]["steps"])
    assert (folder / "private").stat().st_mode & 0o077 == 0

    weights, test = load_file(folder / "weights.safetensors"), load("digits").held_out
    logits = test.inputs.reshape(360, -1) @ weights["Dense_0/kernel"] + weights["Dense_0/bias"]
    assert np.mean(logits.argmax(1) == test.labels) == result["test_accuracy"]

    privacy = result["privacy"]
    assert (privacy["unit"], privacy["neighbouring"], privacy["sampling"]) == (
        "example",
        "add_or_remove",
        "poisson",
    )
    flags = [
        f"--{name}={privacy[name]}"
        for name in ("noise_multiplier", "sampling_rate", "steps", "delta")
    ]
    assert result_of(capsys, "epsilon", *flags)["epsilon"] == privacy["epsilon"] <= 3


def test_a_run_without_a_mechanism_claims_nothing_and_is_never_overwritten(tmp_path, capsys):
    (tmp_path / "flags.txt").write_text(
        f"\ufeff--data={write_idx(tmp_path / 'idx')}\r\n\r\n--mechanism=none\n--out=run\n"
    )
    result = result_of(capsys, "train", "--flagfile=flags.txt", "--validation_size=8")
    assert (result["privacy"], result["validation_accuracy"]) == (None, 1.0)
    assert "test_accuracy" not in result
    assert "never overwritten" in error_of(capsys, "train", "--out=run")
    assert json.loads((tmp_path / "run/result.json").read_text()) == result


@pytest.mark.slow
def test_tokens_train_a_gpt(tmp_path, capsys):
    counting = (np.arange(64)[:, None] + np.arange(6)) % 9
    data = write_npz(
        tmp_path,
        x_train=counting[:, :-1],
        y_train=counting[:, 1:],
        x_test=counting[:9, :-1],
        y_test=counting[:9, 1:],
    )
    result = result_of(
        capsys, "train", f"--data={data}", "--epsilon=50", "--sampling=shuffle", "--seed=0"
    )
    assert result["test_perplexity"] < result["initial_test_perplexity"] / 2


def test_a_run_that_diverges_says_so_and_frees_its_folder(tmp_path, capsys):
    assert (
        main(
            [
                "train",
                f"--data={write_npz(tmp_path)}",
                "--num_classes=10",
                "--learning_rate=1e38",
                "--max_norm=100",
                "--epochs=1",
                "--out=run",
            ]
        )
        == 2
    )
    assert "Lower --learning_rate" in capsys.readouterr().err
    assert not any((tmp_path / "run").iterdir())


def test_epsilon_works_in_both_directions(capsys):
    run = ["--num_examples=60000", "--batch_size=512", "--epochs=40"]
    assert result_of(capsys, "epsilon", "--epsilon=3", *run)["noise_multiplier"] == pytest.approx(
        1.069, abs=2e-3
    )
    assert (
        main(["epsilon", "--noise_multiplier", "0.7", "--sampling_rate=0.01", "--steps=120"]) == 0
    )
    assert capsys.readouterr().out.startswith(
        "(2.462, 1e-05)-differential privacy for adding or removing one example"
    )


def test_epsilon_meets_a_risk_for_a_group_and_plots_the_curve(tmp_path, capsys):
    run = ["--sampling=shuffle", "--sampling_rate=0.1", "--steps=40", "--group_size=3"]
    result = result_of(capsys, "epsilon", "--tpr=0.05", *run, "--plot=curve.PNG")
    # Μ, between two quantiles.
    assert 3 * 2 / result["noise_multiplier"] == pytest.approx(2.3263 - 1.6449, rel=2e-3)
    assert 0.0498 < result["best_attack"]["tpr"] <= 0.05
    assert (tmp_path / "curve.PNG").read_bytes().startswith(b"\x89PNG")
    assert "exists already" in error_of(capsys, "epsilon", "--tpr=0.05", *run, "--plot=curve.PNG")
    assert main(["epsilon", "--noise_multiplier=6", *run]) == 0
    assert (
        "(4.378, 1e-05)-differential privacy for replacing a group of 3 examples"
        in capsys.readouterr().out
    )


def test_a_rounded_rate_does_not_hide_epochs(capsys):
    run = "epsilon", "--sampling=shuffle", "--noise_multiplier=10", "--steps=300"
    assert result_of(capsys, *run, "--sampling_rate=0.333333")["epsilon"] == pytest.approx(
        4.3772, abs=1e-4
    )


def test_rules_of_thumb_are_labelled_and_kept_apart(capsys):
    run = ["--sampling=fixed", "--num_examples=60000", "--batch_size=256", "--epochs=15", "--rules"]
    result = result_of(capsys, "epsilon", "--noise_multiplier=2.6", *run)
    assert result["central_limit"]["estimated_epsilon"] == pytest.approx(1.0686, rel=1e-3)
    assert "no bound" in result["central_limit"]["summary"]
    assert list(result["closed_form"]) == ["summary"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit", "Use one of: train, predict"),
        ("train --epsilom=3", "Use --epsilon."),
        ("train digits", "--name=value"),
        ("train --epsilon=three", "--epsilon=three"),
        ("train --epsilon", "--epsilon"),
        ("train --epsilon=nan", "above 0"),
        ("train --epochs=-1", "--epochs=-1.0 is out of range"),
        ("train --epochs=1e300", "Use at most"),
        ("train --mechanism=none --epochs=1e300", "Use at most"),
        ("train --seed=-1", "from 0"),
        ("train --mechanism=laplace", "dpsgd|dpftrl|none"),
        ("train --mechanism=none --epsilon=1", "no effect with --mechanism=none"),
        ("train --epsilon=1 --noise_multiplier=1", "Give one"),
        ("train --noise_multiplier=-1", "above 0"),
        ("train --noise_multiplier=1e-9", "no privacy"),
        ("train --optimizer=adam", "--learning_rate"),
        ("train --flagfile=missing.txt", "missing.txt"),
        ("train --data=missing.npz", "--data=missing.npz does not exist"),
        ("train --data=~nobody_at_all/x.npz", "does not exist"),
        ("train --max_norm=1e-15 --noise_multiplier=0.5", "too extreme"),
        (
            "epsilon --noise_multiplier=1 --sampling_rate=1e-320 --steps=1 --sampling=shuffle",
            "from 1e-12",
        ),
        ("train --model=cnn", "Use --model=mlp"),
        ("train --delta=0.001", "not under 1/N for 1,437 examples"),
        ("train --delta=0", "above 0"),
        ("train --validation_size=1437", "Use 1 to 1436"),
        (
            "train --batch_size=4096",
            "--batch_size=4096 exceeds the 1,437 training examples. Use at most 1437.",
        ),
        ("epsilon", "either --noise_multiplier"),
        ("epsilon --epsilon=1", "--sampling_rate and --steps"),
        ("epsilon --epsilon=1 --sampling_rate=2 --steps=1", "up to 1"),
        ("epsilon --epsilon=1 --sampling_rate=0.1 --batch_size=5 --steps=1", "described twice"),
        ("epsilon --epsilon=1 --num_examples=10 --batch_size=11 --epochs=1", "Use at most 10"),
        (
            "epsilon --epsilon=1 --num_examples=10 --batch_size=1 --epochs=1 --delta=0.1",
            "not under 1/N",
        ),
        ("epsilon --tpr=0.01 --sampling_rate=0.1 --steps=1", "--tpr=0.01 is not above --fpr=0.01"),
        ("epsilon --tpr=5 --sampling_rate=0.1 --steps=1", "between 0 and 1"),
        ("epsilon --epsilon=1 --sampling_rate=0.1 --steps=1 --group_size=5000", "at most 1,000"),
        ("epsilon --epsilon=1 --sampling_rate=0.1 --steps=1 --plot=curve.txt", ".png"),
        (
            "epsilon --epsilon=1 --sampling_rate=0.1 --steps=1 --plot=nowhere/curve.png",
            "its folder does not",
        ),
        ("epsilon --noise_multiplier=0 --sampling_rate=0.1 --steps=1", "above 0"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, capsys, arguments, message):
    assert message in error_of(capsys, *arguments.split())
    assert not any(tmp_path.iterdir())


def test_a_truncated_file_gets_one_line_from_the_real_process(tmp_path):
    folder = write_idx(tmp_path)
    (tmp_path / IDX_NAMES[1]).write_bytes((tmp_path / IDX_NAMES[1]).read_bytes()[:-3])
    finished = subprocess.run(
        [sys.executable, "-m", "jaxdp", "train", f"--data={folder}"], capture_output=True, text=True
    )
    (line,) = finished.stderr.splitlines()
    assert finished.returncode == 2
    assert line.endswith("is truncated: its header promises 48 bytes. Download it again.")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_the_flags(capsys, command):
    assert main([command, "--help"]) == 0
    assert (
        "--run" if command in ("predict", "generate") else "--noise_multiplier"
    ) in capsys.readouterr().out
