"""One hostile row changes no public file of any command, but through noise that the ledger
charged.
"""

import contextlib
from unittest import mock

import numpy as np
import optax
import pytest

from jaxdp.cli.main import COMMANDS, main
from jaxdp.data.dataset import Dataset
from jaxdp.reports import run_folder
from jaxdp.training.evaluation import NoisyEvaluation
from jaxdp.training.watcher import Watcher
from jaxdp.transforms import release
from tests.neighbours.cases import CASES, MARK, Case
from tests.neighbours.commands import check, public_files
from tests.neighbours.replay import LeakError

# Each step takes every row or client, so that the sums of two runs can be compared.
TRAIN = "train --epochs=2 --batch_size=300"
FEDERATE = "federate --rounds=2 --num_clients=10 --cohort_size=10 --batch_size=64"
SAMPLED = "train --epochs=1 --batch_size=64"


def odd_row(case):
    """One that its reader accepts, and that stands out in every way that it can."""
    first = case.rows[0]
    if isinstance(first, dict):
        is_amount = "." in first["label"]
        return first | {
            "age": "1e30",
            "ward": MARK,
            "label": "1e12" if is_amount else first["label"],
        }
    return case.hostile[-3 if len(first) == 3 else 1]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (TRAIN, "csv"),
        (FEDERATE, "npz"),
        slow("train --epochs=2 --batch_size=150", "csv with users"),
        slow(f"{TRAIN} --recalibrate", "csv"),
        slow("train --epochs=2 --batch_size=300 --recalibrate", "csv with users and a test file"),
        slow(TRAIN, "words with a test file"),
        slow("train --epochs=2 --batch_size=90", "images"),
        slow("federate --rounds=2 --cohort_size=250", "json text with users"),
        slow(TRAIN, "json table with a test file"),
        slow(TRAIN, "json prompts"),
        slow(TRAIN, "npy"),
        slow(f"{TRAIN} --whiten", "npz"),
        slow(
            f"{TRAIN} --microbatch_size=64 --ema_decay=0.5 --checkpoint_every=1", "npz with users"
        ),
        slow(f"{FEDERATE} --dirichlet=1 --local_steps=2", "csv"),
    ],
)
def test_a_row_moves_only_the_releases_and_by_no_more_than_was_charged(tmp_path, command, name):
    case = CASES[name]()
    check(command, case, tmp_path, [odd_row(case)])


@pytest.mark.parametrize(
    "command",
    [
        slow(SAMPLED),
        slow(f"{FEDERATE} --protection=distributed"),
        slow(f"{SAMPLED} --mechanism=dpftrl"),
        slow(f"{SAMPLED} --clip_rule=adaptive"),
        slow(f"{SAMPLED} --noise_decay=0.8 --validation_size=40"),
        slow(f"{SAMPLED} --tune=learning_rate=1,2 --mean_runs=2 --validation_size=40"),
        slow(f"{SAMPLED} --model=gan --num_samples=50"),
        slow(f"{FEDERATE} --protection=local_user"),
    ],
)
def test_a_row_shows_in_no_file_of_the_other_mechanisms(tmp_path, command):
    case = CASES["npz"]()
    check(command, case, tmp_path, [odd_row(case)], checks_sums=False)


@pytest.mark.slow
def test_a_row_shows_in_no_tensorboard_event(tmp_path):
    case = CASES["npz"]()
    with mock.patch("time.time", return_value=1e9):  # each event has the time when it was written
        check(f"{SAMPLED} --tensorboard", case, tmp_path, [odd_row(case)], checks_sums=False)


@pytest.mark.slow
def test_a_held_out_salary_cannot_be_worked_back_from_the_error_and_the_weights(tmp_path):
    random = np.random.default_rng(0)
    rows = [
        f"{age},{1500 * age + random.normal(0, 3000):.0f}" for age in random.integers(20, 65, 1000)
    ]

    def write(stem, rows, _):
        stem.with_suffix(".csv").write_text("\n".join(["age,salary", *rows]))
        return [f"--data={stem}.csv"]

    check("train --epochs=2 --batch_size=1000", Case(write, rows, []), tmp_path, ["47,87670"])


def exact_facts_in_the_result():
    facts, exact_facts = {}, Dataset.exact_facts
    return mock.patch.object(
        Dataset, "exact_facts", lambda data: facts.update(exact_facts(data)) or facts
    ), (mock.patch.object(run_folder, "environment", return_value=facts))


def exact_metrics():
    return [
        mock.patch.object(Watcher, "public_curve", lambda watcher, _: (watcher._history.curve, 0.1))
    ]


def too_little_noise_in_the_metrics():
    start = NoisyEvaluation.__init__
    return [
        mock.patch.object(
            NoisyEvaluation, "__init__", lambda it, noise, *rest: start(it, noise / 3, *rest)
        )
    ]


def sums_that_are_too_large():
    steadied = release.steadied
    return [
        mock.patch.object(release, "steadied", lambda *given: optax.tree.scale(2, steadied(*given)))
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "leak"),
    [
        (exact_facts_in_the_result, "result.json"),
        (exact_metrics, "result.json"),
        (too_little_noise_in_the_metrics, "metrics move by"),
        (sums_that_are_too_large, "sum moves by"),
    ],
)
def test_a_planted_leak_is_found(tmp_path, plant, leak):
    case = CASES["npz"]()
    with contextlib.ExitStack() as stack:
        for patch in plant():
            stack.enter_context(patch)
        with pytest.raises(LeakError, match=leak):
            check(TRAIN, case, tmp_path, [odd_row(case)])


# No guarantee covers what these write.
UNCOVERED = [
    "train --mechanism=none --epochs=1",
    "train --mechanism=blogs --epochs=1",
    "federate --protection=none --rounds=1",
    "federate --protection=central,local_user --rounds=1",
    "score --epochs=1",
    "defend --epochs=1",
    "audit --canaries=gradient --num_canaries=200 --epochs=1",
]


@pytest.mark.slow
@pytest.mark.parametrize("command", UNCOVERED)
def test_a_command_with_no_guarantee_has_no_public_file(tmp_path, command):
    case = CASES["npz"]()
    assert (
        main(
            [
                *command.split(),
                *case.write(tmp_path / "rows", case.rows, case.test_rows),
                f"--out={tmp_path}/r",
            ]
        )
        == 0
    )
    assert (tmp_path / "r/result.json").exists()
    assert not public_files(tmp_path / "r")
    assert (tmp_path / "r/.gitignore").read_text() == "*\n"


def test_no_command_is_forgotten():
    """`epsilon` and `generate` read no data. tests/cli/test_folders.py has `predict`'s one file."""
    assert {command.split()[0] for command in UNCOVERED} | {
        "epsilon",
        "generate",
        "predict",
    } == set(COMMANDS)
