import datetime
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from jaxdp.data.options import DataOptions
from jaxdp.data.sources import load
from jaxdp.data.tables import sheet
from jaxdp.errors import InputError
from jaxdp.models.bins import Bins
from tests.data.tables import NAMES, people, prices, write

ROWS = people()


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_is_the_clean_table(dataset):
    clean = load(write("clean.csv", ROWS))
    for found, expected in zip(
        (*dataset.train, *dataset.held_out), (*clean.train, *clean.held_out), strict=True
    ):
        np.testing.assert_array_equal(found, expected)
    assert len(dataset.train.labels) + len(dataset.held_out.labels) == len(ROWS)


def changed(column, change):
    return [
        [change(cell) if place == column and cell else cell for place, cell in enumerate(row)]
        for row in ROWS
    ]


def dated(style):
    return changed(3, lambda cell: datetime.date.fromisoformat(cell).strftime(style))


def german(cell):
    return f"{float(cell):,}".translate(str.maketrans(",.", ".,"))


SAVED = {
    "semicolons and decimal commas": (changed(2, german), {"delimiter": ";"}),
    "tabs": (ROWS, {"delimiter": "\t"}),
    "CRLF, all quoted": (ROWS, {"lineterminator": "\r\n", "quoting": 1}),
    "dollars and thousands": (changed(2, lambda cell: f"${float(cell):,}"), {}),
    "spaces and capitals": ([[f" {cell.upper()} " for cell in row] for row in ROWS], {}),
    "other words for missing": (
        [[cell or ("N/A", "?")[n % 2] for cell in row] for n, row in enumerate(ROWS)],
        {},
    ),
    "blank rows": ([part for row in ROWS for part in (row, [""] * 5, [])], {}),
    "empty columns": ([[*row, "", ""] for row in ROWS], {"names": [*NAMES, "", ""]}),
    "pandas's index": ([[n, *row] for n, row in enumerate(ROWS)], {"names": ["", *NAMES]}),
    "R's row names": ([[n + 1, *row] for n, row in enumerate(ROWS)], {"delimiter": "\t"}),
    "no header": (ROWS, {"names": None}),
    "no header, decimal commas": (changed(2, german), {"names": None, "delimiter": ";"}),
    **{
        style: (dated(style), {})
        for style in ("%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%B %d, %Y", "%Y-%m-%d 00:00:00")
    },
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_a_spreadsheet_saves_it_is_the_clean_one(name):
    assert_is_the_clean_table(load(write("a.csv", SAVED[name][0], **SAVED[name][1])))


@pytest.mark.parametrize(
    "top", ["\ufeff", "sep=,\n", "Customers,,,,\n,,,,\n", "Sales, 2024\nMade:,today,,,\n\n"]
)
def test_what_stands_above_the_header_is_skipped_and_named(top):
    Path("a.CSV").write_text(top + Path(write("b.csv", ROWS)).read_text("utf-8"), "utf-8")
    assert_is_the_clean_table(dataset := load("a.CSV"))
    assert ("as a title" in dataset.notes[0]) == top[0].isupper()


def test_parquet_and_json_lines_are_the_same_table():
    kinds = int, str, float, datetime.date.fromisoformat, str
    records = [
        {name: kind(x) for name, kind, x in zip(NAMES, kinds, row, strict=True) if x}
        for row in ROWS
    ]
    parquet.write_table(pa.Table.from_pylist(records), "a.parquet", row_group_size=25)
    Path("a.jsonl").write_text(
        "".join(json.dumps(record, default=str) + "\n" for record in records)
    )
    assert_is_the_clean_table(load("a.parquet"))
    assert_is_the_clean_table(load("a.jsonl", DataOptions(label=" Bought")))


def test_files_as_uci_publishes_them_load_from_their_folder():
    lines = [", ".join(cell.replace(",", "") or "?" for cell in row) for row in ROWS]
    Path("a.data").write_text("\n".join(lines[:40]) + "\n\n", "utf-8")
    Path("a.test").write_text("|1x3 Cross validator\n" + ".\n".join(lines[40:]) + ".\n\n", "utf-8")
    dataset = load(".")
    assert [dataset.classes[n] for n in (*dataset.train.labels, *dataset.held_out.labels)] == [
        row[-1] for row in ROWS
    ]


def test_a_test_file_is_matched_by_its_columns_names():
    other = people(seed=1)
    straight, turned = (
        write("b.csv", other),
        write("c.csv", [row[::-1] for row in other], [*map(str.upper, NAMES[::-1])]),
    )
    first, second = (
        load(write("a.csv", ROWS), DataOptions(test_data=name)).held_out
        for name in (straight, turned)
    )
    np.testing.assert_array_equal(first.inputs, second.inputs)
    np.testing.assert_array_equal(first.labels, [row[-1] == "Yes" for row in other])


def with_cell(column, cell):
    return [
        [cell if (n, place) == (8, column) else x for place, x in enumerate(row)]
        for n, row in enumerate(ROWS)
    ]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([*ROWS[:8], ROWS[8][:3], *ROWS[9:]], {}, "line 10, has 3 cells where 5"),
        ([*ROWS[:8], [*ROWS[8], "x"], *ROWS[9:]], {}, "line 10, has 6 cells where 5"),
        (with_cell(0, "4O"), {}, "line 10, has '4O' in column 'age', which is not a number"),
        (with_cell(2, "1,5"), {}, "line 10, has '1,5' in column 'income'"),
        (with_cell(3, "2020-02-30"), {}, "line 10, .* not a date"),
        (with_cell(4, " "), {}, "line 10, .* no label"),
        (changed(3, lambda _: "01/02/2020"), {}, "day and month are ambiguous"),
        (changed(2, lambda _: "1,234"), {}, "decimal=point or --decimal=comma"),
        (
            [[*row[:2], "7.468" if n else "1,5", *row[3:]] for n, row in enumerate(ROWS)],
            {},
            "decimal=point or",
        ),
        (changed(4, lambda _: "Yes"), {}, "one label or none"),
        ([[*row[:4], f"note {n}"] for n, row in enumerate(ROWS)], {}, "too many labels"),
        (ROWS, {"label": "sold"}, "label=sold names no column .* age, city"),
        (ROWS, {"task": "regression"}, "not a number"),
        (ROWS, {"max_length": 4}, "is for text"),
        (ROWS, {"test_data": "a.csv"}, "holds the training rows"),
        ([], {}, "holds no rows"),
    ],
)
def test_an_unclear_table_is_refused_with_its_cause(rows, options, message):
    with pytest.raises(InputError, match=message):
        load(write("a.csv", rows), DataOptions(**options))


def test_a_quote_that_never_closes_swallows_no_rows():
    Path("a.csv").write_text("x,y\n" + "1,a\n2,b\n" * 20 + '3,"a\n' + "1,a\n" * 5)
    with pytest.raises(InputError, match="line 42, has a stray quote"):
        load("a.csv")


def test_a_row_that_might_be_data_is_not_published_as_names():
    rows = [["unknown", *ROWS[0][1:]], *ROWS[1:]]
    with pytest.raises(InputError, match="--header or --noheader"):
        load(write("a.csv", rows, None))
    assert load("a.csv", DataOptions(header=True)).table.schema.fields[0].name == "unknown"


def test_a_table_past_a_limit_is_refused_before_it_is_read(monkeypatch):
    with Path("huge.csv").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(InputError, match="limit of 2 GiB"):
        load("huge.csv")
    with pytest.raises(InputError, match="4,096 columns"):
        load(write("wide.csv", [range(5000)] * 3, None))
    parquet.write_table(pa.table({"x": range(100), "y": range(100)}), "a.parquet")
    monkeypatch.setattr(sheet, "MOST_CELLS", 199)
    with pytest.raises(InputError, match="199 cells"):
        load("a.parquet")


@pytest.mark.parametrize("seed", range(3))
def test_one_more_row_changes_no_other_rows_features_or_side(seed):
    def sides(rows):
        # Scales are facts, which only a census hides. tests/neighbours checks those.
        Path("s.json").write_text('{"age": [0, 99], "income": [0, 1e5], "joined": "category"}')
        dataset = load(write("a.csv", rows), DataOptions(schema="s.json"))
        return [
            sorted(map(tuple, split.inputs.tolist())) for split in (dataset.train, dataset.held_out)
        ]

    rows = people(seed=seed) * 2
    for extra in ["1e9", "Atlantis", "-5", "1901-01-01", "No"], rows[0]:
        before, after = sides(rows), sides([*rows[:seed], extra, *rows[seed:]])
        for small, large in zip(before, after, strict=True):
            for row in small:
                large.remove(row)
        assert sum(map(len, after)) == 1


def test_a_schema_gives_exact_features():
    schema = {
        "Age": [0, 160],
        "city": ["New York", "köln", "Paris, TX"],
        "income": "ignore",
        "joined": "ignore",
    }
    Path("s.json").write_text(json.dumps(schema | {"bought": ["yes", "no", "maybe"]}))
    test = write(
        "b.csv",
        [
            ["25", "KÖLN", "", "", "maybe"],
            ["", "", "", "", "no"],
            ["999", "New York", "", "", "yes"],
        ],
    )
    dataset = load(write("a.csv", ROWS), DataOptions(schema="s.json", test_data=test))
    expected = np.zeros((3, 4 + 18))
    expected[0, [1, 4 + 2, 4 + 3]], expected[1, [3, 4 + 17]], expected[2, [0, 4 + 16]] = (
        [1, 0.5, 0.5],
        1,
        1,
    )
    # First comes the age itself, from -2 to 2 between its bounds.
    found = Bins(dataset.table.lengths, dataset.table.heights)(dataset.held_out.inputs)
    np.testing.assert_array_equal(found, np.c_[[-1.375, 0, 2], expected])
    assert dataset.held_out.labels.tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    "schema", ["[", "[]", '{"age": [3, 1]}', '{"agee": "number"}', '{"city": ["Köln"]}']
)
def test_a_schema_that_does_not_fit_is_refused(schema):
    Path("s.json").write_text(schema, "utf-8")
    with pytest.raises(InputError, match="schema"):
        load(write("a.csv", ROWS), DataOptions(schema="s.json"))


def test_many_numbers_are_a_regression_and_a_few_are_classes():
    assert load(write("a.csv", prices(60), ["size", "price"])).is_regression
    grades = write(
        "b.csv", [[n, ("10", "2.0", "2", "-1")[n % 4]] for n in range(60)], ["x", "grade"]
    )
    assert load(grades).classes == ("-1", "2", "10")
    assert load(grades, DataOptions(task="regression")).is_regression


def test_a_users_rows_are_pointed_out_and_then_stay_together():
    path = write(
        "a.csv", [[f"p{n % 20}", *row] for n, row in enumerate(ROWS)], ["Patient ID", *NAMES]
    )
    assert "Up to 3 rows share one 'Patient ID'" in "".join(load(path).notes)
    dataset = load(path, users="patient id")
    assert set(np.bincount(dataset.users)) == {0, 3}
    assert [field.name for field in dataset.table.schema.inputs] == NAMES[:4]


def test_dropping_duplicates_keeps_no_copy_of_a_training_row_on_either_side():
    dataset = load(write("a.csv", ROWS * 3), DataOptions(drop_duplicates=True))
    train, held_out = (
        {row.tobytes() for row in split.inputs} for split in (dataset.train, dataset.held_out)
    )
    assert (len(dataset.train.labels), len(dataset.held_out.labels)) == (len(train), len(held_out))
    assert (len(train | held_out), train & held_out) == (len(ROWS), set())


def test_a_table_of_text_alone_must_say_whether_it_has_a_header():
    path = write("a.csv", [row[1::3] for row in ROWS], ["Oslo", "HIV"])
    with pytest.raises(InputError, match="--header or --noheader"):
        load(path)
    assert load(path, DataOptions(label="hiv")).classes == ("No", "Yes")
    with pytest.raises(InputError, match="names no column"):
        load(write("b.csv", ROWS, None), DataOptions(label="Yes"))
    test = write("c.csv", [["Rome", "HIV"], ["Köln", "No"]], None)
    assert len(load(path, DataOptions(header=False, test_data=test)).held_out.labels) == 2


def test_pandass_numbered_columns_are_a_header():
    rows = [[n, *row, n % 2] for n, row in enumerate(prices(60))]
    assert [
        x.name for x in load(write("a.csv", rows, ["", "0", "1", "y"])).table.schema.inputs
    ] == ["0", "1"]


def test_two_stray_quotes_swallow_no_rows():
    lines = [f"{n}\tpipe\t{n % 2}" for n in range(100)]
    lines[10], lines[60] = '10\t"big one\t0', '60\tpipe 12"\t0'
    Path("a.tsv").write_text("\n".join(lines))
    assert "100 rows" in load("a.tsv").notes[0]
    # Between commas, quotation marks do quote.
    Path("a.csv").write_text("\n".join(lines).replace("\t", ","))
    with pytest.raises(InputError, match="line 11, has a stray quote"):
        load("a.csv")


def test_after_decimal_commas_a_lone_point_is_not_guessed_at():
    path, test = (
        write("a.tsv", changed(2, german), delimiter="\t"),
        write("b.csv", changed(2, lambda _: "7.468")),
    )
    with pytest.raises(InputError, match="decimal=point or --decimal=comma"):
        load(path, DataOptions(test_data=test))


def test_one_more_user_moves_no_other_users_rows():
    rows, names = [[n % 30, *row] for n, row in enumerate(ROWS)], ["who", *NAMES]
    before, after = (
        load(write("a.csv", x, names), users="who") for x in (rows, [*rows, ["guest", *ROWS[0]]])
    )
    assert set(after.source_rows) - {len(ROWS)} == set(before.source_rows)


def test_a_labels_bounds_are_in_the_fingerprint():
    def fingerprint(high):
        Path("s.json").write_text(json.dumps({"price": [0, high]}))
        return load(
            write("a.csv", prices(60), ["size", "price"]), DataOptions(schema="s.json")
        ).fingerprint()

    assert fingerprint(1) == fingerprint(1) != fingerprint(2)
