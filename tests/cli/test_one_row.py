"""One row must not show in what a run publishes, nor change how the other rows are read."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxdp.cli.main import main
from jaxdp.data.options import DataOptions
from jaxdp.data.sources import load
from jaxdp.data.tables import fitting
from jaxdp.errors import InputError
from jaxdp.models.catalog import tokenizer_for
from jaxdp.models.tokenizer import words_in
from jaxdp.training.census import NoisyCensus
from tests.cli.calls import QUICK, error_of, exact_of, result_of
from tests.data.tables import NAMES, people, write

SECRET = "zanzibar"
BRIEF = ["--epochs=2", "--batch_size=250"]


@pytest.fixture(autouse=True)
def with_no_scales(monkeypatch):
    """A row can tip a step of their noisy search, as it can a count. See tests/neighbours."""
    monkeypatch.setattr(fitting, "noisy_scales", lambda columns, *_: [None] * len(columns))


def read(data, seed=0, epsilon=3, model="gpt", users=None, **options):
    vocabulary, words = (
        functools.partial(tokenizer_for, model),
        words_in if model == "lstm" else None,
    )
    return load(
        str(data),
        DataOptions(**options),
        vocabulary,
        users,
        NoisyCensus(epsilon, None, seed),
        words,
    )


def published(dataset):
    """All but the count, which has noise of its own."""
    return {name: value for name, value in vars(dataset.outline()).items() if name != "count"}


def assert_same_reading(without, with_one):
    """For a row that was added last."""
    assert published(without) == published(with_one)
    for before, after in zip(
        (*without.train, *without.held_out), (*with_one.train, *with_one.held_out), strict=True
    ):
        np.testing.assert_array_equal(before, after[: len(before)])
    assert SECRET not in repr(with_one.outline())


def lines(path, rows):
    Path(path).write_text("\n".join(rows) + "\n")
    return path


def numbers(count, seed=0):
    random = np.random.default_rng(seed)
    return [
        f"{x:.3f},{random.integers(10, 99)},{'yes' if x > 5 else 'no'}"
        for x in random.uniform(1, 9, count)
    ]


@pytest.mark.parametrize("schema", [None, "s.json"])
def test_one_decimal_comma_does_not_multiply_the_other_rows(schema):
    Path("s.json").write_text('{"0": [0, 10], "1": [0, 100], "2": ["no", "yes"]}')
    rows = numbers(3000)
    without, with_one = (
        read(lines("a.csv", x), schema=schema) for x in (rows, [*rows, '2.125,"2,5",no'])
    )
    assert_same_reading(without, with_one)
    np.testing.assert_array_equal(
        without.train.inputs, read(lines("a.csv", rows), schema=schema, decimal="point").train[0]
    )


def test_neither_the_count_nor_the_hold_out_follows_a_rows_label():
    Path("s.json").write_text('{"0": [0, 100], "1": [0, 100], "2": ["no", "yes"]}')
    counts, sides = set(), []
    for seed in range(20):
        no, yes = (
            read(lines("a.csv", [*numbers(1000), f"35,5.28,{label}"]), seed, 0.1, schema="s.json")
            for label in ("no", "yes")
        )
        assert (no.count, no.row_numbers().tolist()) == (yes.count, yes.row_numbers().tolist())
        counts.add(no.count - len(no.train.labels))
        sides.append(1000 in no.row_numbers())
    assert np.std(list(counts)) > 100
    assert 0 < sum(sides) < 20


def test_a_held_out_salary_is_not_in_the_metrics_and_only_four_things_are_not_covered(capsys):
    random = np.random.default_rng(0)
    rows = [
        [age, round(1500 * age + random.normal(0, 3000))] for age in random.integers(20, 65, 1000)
    ]
    result = result_of(
        capsys, "train", f"--data={write('a.csv', rows, ['age', 'salary'])}", *BRIEF, "--out=r"
    )
    exact, privacy = exact_of("r"), result["privacy"]
    assert all(
        noisy["loss"] != true["loss"]
        for noisy, true in zip(result["curve"], exact["curve"], strict=True)
    )
    assert (privacy["epsilon"], privacy["delta"], result["treated_as_public"]) == (3, 1e-5, [])
    statement = Path("r/privacy.md").read_text("utf-8").partition("## What is not covered")[2]
    listed = [line for line in statement.splitlines() if line.startswith("- ")]
    words = "tuning", "other rows", "other run", "Floating-point rounding"
    assert all(word in line for word, line in zip(words, listed, strict=True))

    assert result_of(capsys, "epsilon", "--verify=r")["verification"]["agrees"]
    ledger = json.loads(Path("r/ledger.json").read_text())
    facts = ledger["facts"]
    for change in (
        {"evaluation_noise": ledger["evaluation_noise"] / 2},
        {"evaluation_noise": None},
        {"facts": facts | {"noise_multiplier": facts["noise_multiplier"] / 2}},
        {"facts": facts | {"count_epsilon": 1}},
        {"facts": facts | {"leak": 1e-5}},
    ):
        Path("r/ledger.json").write_text(json.dumps(ledger | change))
        assert main(["epsilon", "--verify=r"]) == 1


@pytest.mark.parametrize(
    "part",
    [slice(None), slice(None, None, -1), slice(100, 300)],
    ids=["the same", "reversed", "a part"],
)
def test_training_rows_are_refused_as_test_rows(part):
    rows, texts = people(1000), [f"line {n}" for n in range(1000)]
    x, y = np.random.default_rng(0).normal(size=(1000, 3)), np.arange(1000) % 2
    np.savez("a.npz", x_train=x, y_train=y, x_test=x[part], y_test=y[part])
    for data, test in (
        (write("a.csv", rows), write("b.csv", rows[part])),
        (lines("a.txt", texts), lines("b.txt", texts[part])),
        ("a.npz", None),
    ):
        with pytest.raises(InputError, match=r"test rows are training rows|holds the training"):
            read(data, test_data=test)


def test_rows_that_are_equal_by_chance_are_told_only_to_the_owner():
    def coarse(seed):
        return [
            [*row, "ab"[row[0] % 2]]
            for row in np.random.default_rng(seed).integers(8, size=(1000, 3)).tolist()
        ]

    dataset = read(
        write("a.csv", coarse(0), NAMES[:4]), test_data=write("b.csv", coarse(1), NAMES[:4])
    )
    assert any("training rows also hold" in note for note in dataset.notes)


def test_test_rows_of_training_users_are_left_out():
    rows = [[f"u{n % 900}", *row] for n, row in enumerate(people(1800))]
    tests = [[f"u{n // 2}", *row] for n, row in enumerate(people(40, seed=1), start=1780)]
    names = ["who", *NAMES]
    dataset = read(write("a.csv", rows, names), users="who", test_data=write("b.csv", tests, names))
    assert (len(dataset.held_out.labels), len(set(dataset.held_out_users))) == (20, 10)
    assert any("left out 20 rows" in note for note in dataset.notes)


def test_a_rare_word_is_never_in_the_vocabulary():
    random = np.random.default_rng(0)
    texts = [
        " ".join(random.choice(["the", "cat", "sat", "on", "a", "mat"], 4)) for _ in range(300)
    ]
    lines("a.txt", [*texts, f"the {SECRET} {SECRET} sat"])
    for seed in range(40):
        assert read("a.txt", seed, model="lstm").outline().words[2:] == (
            "a",
            "cat",
            "mat",
            "on",
            "sat",
            "the",
        )
    with pytest.raises(InputError, match="Give --vocabulary=FILE"):
        read(lines("b.txt", [f"word{n} other{n}" for n in range(300)]), model="lstm")
    assert read("b.txt", model="lstm", vocabulary=lines("v.txt", ["Word1", "b"])).outline().words[
        2:
    ] == ("b", "word1")


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (lambda n: f"{n % 7},,{'ab'[n % 2]}", f"1,,{SECRET}"),
        (lambda n: f"{n % 7},,{n % 5}", "1,,2.5"),
        (lambda n: f"{n % 7},,{n % 5}", "1,2020-01-02,2"),
        (lambda n: f"{n % 7},{n % 12 + 1}/{n % 28 + 1}/2020,{n % 5}", "1,25/12/2020,2"),
    ],
    ids=[
        "its own label",
        "a label of 2.5",
        "a date in an empty column",
        "a date with its day first",
    ],
)
def test_one_row_changes_no_type_task_or_class(usual, odd):
    rows = ["x,y,z", *map(usual, range(2000))]
    without, with_one = (read(lines("a.csv", x), header=True) for x in (rows, [*rows, odd]))
    assert_same_reading(without, with_one)
    assert len(without.classes) in (2, 5)


def test_rare_labels_share_one_class_when_together_they_are_many():
    dataset = read(
        lines(
            "a.csv", ["x,y", *(f"{n},{'ab'[n % 2] if n % 7 else f'rare{n}'}" for n in range(3000))]
        )
    )
    assert dataset.classes == ("a", "b", "other")
    np.testing.assert_array_equal(dataset.train.labels == 2, dataset.row_numbers() % 7 == 0)


def test_one_rows_json_key_is_not_published():
    rows = [json.dumps({"b": n % 7, "a": n % 3, "y": "pq"[n % 2]}) for n in range(2000)]
    odd = json.dumps({SECRET: 1, "Y": "p", "A": 2})
    without, last, first = (
        read(lines("a.jsonl", x), label="y") for x in (rows, [*rows, odd], [odd, *rows])
    )
    assert_same_reading(without, last)
    assert published(first) == published(without)


def test_a_first_row_of_odd_words_is_not_published_as_the_columns_names():
    rows = numbers(2000)
    without, with_one = (
        read(lines("a.csv", x)) for x in (rows, [f"{SECRET},smith,diabetic", *rows])
    )
    assert_same_reading(without, with_one)
    # Once it is declared.
    assert read("a.csv", label="diabetic").outline().schema.fields[0].name == SECRET


def test_one_images_folder_or_colour_changes_nothing():
    random = np.random.default_rng(0)
    for n in range(400):
        Path("a", "cd"[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(4, 4), dtype=np.uint8)).save(
            f"a/{'cd'[n % 2]}/{n:03}.png"
        )
    without = read("a")
    Path("a", SECRET).mkdir()
    Image.new("RGB", (4, 4), "red").save(f"a/{SECRET}/1.png")
    assert_same_reading(without, read("a"))
    assert (without.classes, without.train.inputs.shape[1:]) == (("c", "d"), (4, 4))
    assert read("a", colour=True, classes=f"c,d,{SECRET}").outline().input_shape == (4, 4, 3)


@pytest.mark.parametrize("kind", ["npz", "npy", "tokens"])
def test_one_arrays_label_does_not_change_the_weights_shape(kind):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(1101, 3)), np.r_[np.arange(1100) % 2, 7]
    if kind == "tokens":
        x = y = np.r_[random.integers(50, size=(1100, 6)), [[0, 1, 2, 3, 4, 5000]]]

    def saved(end):
        arrays = {
            "x_train": x[100:end],
            "y_train": y[100:end],
            "x_test": x[:100],
            "y_test": y[:100],
        }
        np.savez("a.npz", **arrays)
        for name, array in arrays.items():
            np.save(name, array)
        return read("." if kind == "npy" else "a.npz").in_memory()

    without = saved(1100)
    assert_same_reading(without, saved(1101))
    assert without.num_classes == (64 if kind == "tokens" else 2)


def test_one_more_line_of_text_replaces_no_training_record():
    texts = [f"line {n}" for n in range(1000)]
    for seed in range(10):
        fewer, more = (
            read(lines("a.txt", texts[:count]), seed).row_numbers().tolist()
            for count in (999, 1000)
        )
        assert more in (fewer, [*fewer, 999])


@pytest.mark.parametrize("spelling", ["%d", "%.1f", "%.3f", "%.6f", "%.18e"])
@pytest.mark.parametrize(
    ("labels", "classes"),
    [([0, 1], 2), ([-1, 1], 2), (range(12), 12), (range(9000), None)],
    ids=str,
)
def test_a_label_is_a_class_or_a_quantity_however_its_whole_numbers_are_spelt(
    spelling, labels, classes
):
    random = np.random.default_rng(0)
    np.savetxt(
        "a.csv",
        np.c_[random.uniform(size=5000), random.choice(labels, 5000)],
        ["%.2f", spelling],
        ",",
    )
    found = read("a.csv")
    assert (None if found.is_regression else found.num_classes) == classes


def test_a_label_that_a_drafted_schema_would_give_away_is_named(capsys):
    path = lines("a.csv", ["x,y", *(f"{n},{'ab'[n % 2]}" for n in range(60)), "7,Zebra fever"])
    assert "Very few have the label 'Zebra fever': listing" in error_of(
        capsys, "train", f"--data={path}", "--out=r"
    )


def test_a_small_table_gets_a_schema_to_confirm_and_then_trains(capsys):
    command = ["train", f"--data={write('a.csv', people(60))}", *QUICK[:2], "--epochs=1", "--out=r"]
    assert "then give --schema=r/private/schema.json" in error_of(capsys, *command)
    assert json.loads(Path("r/private/schema.json").read_text()) == dict(
        zip(NAMES, ["number", "category", "number", "date", ["No", "Yes"]], strict=True)
    )
    assert result_of(capsys, *command, "--schema=r/private/schema.json")["data"]["classes"] == [
        "No",
        "Yes",
    ]


@pytest.mark.parametrize(
    ("rows", "fix"),
    [
        ([",x,y", *(f"{n},{n % 7},{n % 2}" for n in range(999))], "--header"),
        (["x,y,,", *(f"{n % 7},{n % 2},," for n in range(999)), "1,1,,9"], "does not name"),
        ([*(f"{n % 7},{n % 2},," for n in range(999)), "1,1,,9"], "blank in most rows"),
        (["7,1", *(f"{n};{n % 7},{n % 2}" for n in range(999))], "sep=,"),
    ],
    ids=["row numbers", "a cell past the header", "a cell in the padding", "two separators"],
)
def test_a_layout_that_one_row_could_change_is_refused(rows, fix):
    with pytest.raises(InputError, match=fix):
        read(lines("a.csv", rows), label="1" if "9" in rows[-1][-1] else None)
