"""The audit of a whole command refutes the leaks that are planted in it, and no true claim."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest

from jaxdp.cli.common import from_flags, settings_from
from jaxdp.cli.data import open_data
from jaxdp.cli.main import main, parse
from jaxdp.data.options import DataOptions
from jaxdp.errors import InputError
from jaxdp.studies.command_audit import Subject, attack, audit_command, built_in_subjects
from jaxdp.studies.hostile_rows import MARK, hostile_rows
from jaxdp.training.census import NoisyCensus
from probes import planted_leaks
from tests.cli.calls import error_of
from tests.neighbours.cases import CASES
from tests.neighbours.commands import public_files
from tests.neighbours.readers import EPSILON

# The fewest runs that can refute ε = 1, at this confidence.
TRIALS, CONFIDENCE = 14, 0.8


def train(flags):
    return main(["train", "--epsilon=1", *flags])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "name", "clue"),
    [
        (planted_leaks.old_hold_out, "table", "num_examples"),
        (planted_leaks.old_vocabulary, "text", "the row's own text"),
        (contextlib.nullcontext, "table", None),
        pytest.param(contextlib.nullcontext, "text", None, marks=pytest.mark.slow),
    ],
    ids=["the old hold-out", "the old vocabulary", "today's table", "today's text"],
)
def test_only_a_planted_leak_is_refuted(tmp_path, plant, name, clue):
    with plant():
        verdict = audit_command(
            train, [built_in_subjects(tmp_path, 1)[name]], tmp_path, TRIALS, CONFIDENCE, seed=0
        )
    assert verdict.reach > verdict.epsilon == 1
    assert len(verdict.findings) == 2
    assert verdict.refuted == (clue is not None)
    assert clue is None or clue in " ".join(verdict.notes)


def counting(scale, folder="."):
    """A command that claims ε = 1 for a count of lines.

    That is true if its Laplace noise has a scale of 1.
    """

    def command(arguments):
        given = dict(argument.removeprefix("--").split("=") for argument in arguments)
        noise = np.random.default_rng(int(given["seed"])).laplace(scale=scale)
        claim = {
            "epsilon": 1,
            "delta": 0,
            "neighbouring": "add_or_remove",
            "unit": "example",
            "not_covered": [],
        }
        Path(given["out"], folder).mkdir(parents=True)
        Path(given["out"], "result.json").write_text(json.dumps({"privacy": claim}))
        count = len(Path(given["data"]).read_text().split()) / 2 + noise
        Path(given["out"], folder, "count.json").write_text(json.dumps({"count": count}))
        return 0

    return command


@pytest.mark.parametrize(
    ("scale", "folder", "low", "high"), [(1, ".", 0.3, 1), (0.2, ".", 2, 5), (0, "private", 0, 0)]
)
def test_the_bound_follows_the_true_epsilon_of_the_public_files(tmp_path, scale, folder, low, high):
    (tmp_path / "a.txt").write_text("two words\n")
    verdict = audit_command(
        counting(scale, folder), [Subject(tmp_path / "a.txt", [])], tmp_path, 400, seed=0
    )
    assert low <= verdict.epsilon_lower_bound <= high
    assert (tmp_path / "a.txt").read_text() == "two words\n"


def test_choosing_among_many_clues_raises_no_more_false_alarms_than_stated():
    """With these runs both choosing and scoring, the best of 300 clues would nearly always seem to
    tell.
    """
    random = np.random.default_rng(0)

    def views():
        return [
            dict(zip(map(str, range(300)), row, strict=True))
            for row in random.normal(size=(24, 300)).tolist()
        ]

    assert sum(attack(views(), views(), 12, 0, 0.8)[1] > 0 for _ in range(50)) <= 10


@pytest.mark.parametrize("name", [name for name in CASES if name != "idx"])
def test_each_hostile_row_adds_one_row_to_its_files(tmp_path, name):
    case = CASES[name]()
    flags = [
        flag
        for flag in case.flags.split()
        if not flag.startswith(("--drop_duplicates", "--validation_size"))
    ]

    def written(folder):
        (tmp_path / folder).mkdir()
        values = parse(
            ["train", *case.write(tmp_path / folder / "rows", case.rows, case.test_rows), *flags]
        )
        return values, hostile_rows(
            Path(values.data), from_flags(DataOptions, values), values.users
        )

    def count(values):
        dataset = open_data(values, settings_from(values), NoisyCensus(EPSILON, None, 0))
        return len(dataset.train.labels) + len(dataset.held_out.labels)

    values, rows = written("as it is")
    before, counts = count(values), []
    for place in range(len(rows)):
        values, rows = written(str(place))
        rows[place].add()
        with contextlib.suppress(InputError):
            counts.append(count(values))
    assert set(counts) == {before + 1}


@pytest.mark.slow
def test_an_audit_of_the_users_own_data_is_private_and_leaves_the_data_alone(tmp_path, capsys):
    case = CASES["npz"]()
    (data,) = case.write(tmp_path / "rows", case.rows, case.test_rows)
    before = (tmp_path / "rows.npz").read_bytes()
    flags = [
        data,
        "--epsilon=16",
        "--epochs=1",
        "--batch_size=300",
        "--trials=8",
        f"--out={tmp_path / 'run'}",
    ]
    assert main(["audit", "--command=train", *flags]) == 0
    assert "ε = 16 is not tested" in capsys.readouterr().out
    assert (tmp_path / "rows.npz").read_bytes() == before
    assert not public_files(tmp_path / "run")
    left = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert {"report.html", "result.json"} < {path.name for path in left}
    assert not any(path.suffix == ".npz" or MARK.encode() in path.read_bytes() for path in left)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--command=train --canaries=input", "--canaries has no effect"),
        ("--command=train --model=mlp", "Add --data=FILE"),
        ("--command=train --trials=3", "8 or more"),
        ("--command=train --data=digits", "no file or folder"),
        ("--command=train --data=idx", "cannot add a row to IDX"),
        ("--command=train --data=npz.npz --model=lstm --trials=8", "refuses the data as it is"),
        ("--users=who", "Add --command=train"),
        pytest.param(
            "--command=train --data=npz.npz --num_classes=3 --epochs=1 --sampling=shuffle",
            "no ε covers adding a row",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in "idx", "npz":
        case = CASES[name]()
        case.write(Path(name), case.rows, case.test_rows)
    assert message in error_of(capsys, "audit", *arguments.split())
