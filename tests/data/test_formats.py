"""Tables in other formats read as the clean CSV file does."""

import datetime
import gzip
import json
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from PIL import Image

from jaxdp.data import DataOptions, load
from jaxdp.data.images import read_images
from jaxdp.data.tables.sources import read_sheet
from jaxdp.errors import InputError
from tests.data.tables import NAMES, write
from tests.data.test_tables import ROWS, assert_is_the_clean_table

KINDS = int, str, float, datetime.date.fromisoformat, str
TYPED = [[kind(x) if x else None for kind, x in zip(KINDS, row, strict=True)] for row in ROWS]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cells_of(name, text):
    Path(name).write_text(text)
    sheet = read_sheet(Path(name), DataOptions(header=True))
    return [[column.at(row) for column in sheet.columns] for row in range(len(sheet.lines))]


def test_gzipped_files_and_a_json_array_are_the_same_table():
    Path("a.CSV.gz").write_bytes(gzip.compress(Path(write("b.csv", ROWS)).read_bytes()))
    assert_is_the_clean_table(load("a.CSV.gz"))
    objects = [dict(zip(NAMES, row, strict=True)) for row in TYPED]
    Path("a.json").write_text(json.dumps(objects, default=str, indent=1))
    lines = "\n".join(json.dumps(one, default=str) for one in objects)
    Path("a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    for name in "a.json", "a.jsonl.gz":
        assert_is_the_clean_table(load(name, DataOptions(label="bought")))


@pytest.mark.parametrize("decimal", [None, "comma"])
def test_a_workbook_with_a_title_and_another_sheet_is_the_same_table(decimal):
    book = openpyxl.Workbook()
    for row in ["Customers"], [], NAMES, *TYPED:
        book.active.append(row)
    book.active["Z900"].number_format = "0.00"  # a stray format, and no value
    book.create_sheet("Notes").append(["Made today"])
    book.save("a.xlsx")
    assert_is_the_clean_table(dataset := load("a.xlsx", DataOptions(decimal=decimal)))
    assert "only the first sheet" in dataset.notes[0]
    book.move_sheet("Notes", -1)
    book.save("a.xlsx")
    with pytest.raises(InputError, match="only the first sheet, 'Notes'"):
        load("a.xlsx", DataOptions(label="bought"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", b"age,label", "no .xlsx workbook"),
        ("a.csv.gz", b"age,label", "no whole gzip file"),
        ("a.csv.gz", gzip.compress(b"age,label\n1,2\n" * 99)[:-9], "no whole gzip file"),
        ("a.csv.gz", gzip.compress(b"1,2\n" * 9999), "unpacks to over"),
        ("a.json", b'{"age": 1}\n{"age": 2}', "name it .jsonl"),
        ("a.json", b'{"age": [1, 2]}', "not an array of objects"),
        ("a.json", b'[{"age": 1}, {"age": [2]}]', "record 2, has a list"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_its_cause(monkeypatch, name, content, message):
    monkeypatch.setattr("jaxdp.data.lines.MOST_UNPACKED", 10_000)
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(name)


@pytest.mark.parametrize("layout", ["{} {} {} {}\n", "  {:<6}{:>4}{:>8}{:>3}  \n"])
def test_spaces_separate_cells_where_nothing_else_does(layout):
    rows = [[f"A{n}", str(n), str(1169 * n), str(n % 2)] for n in range(9)]
    text = "".join(layout.format(*row) for row in [["id", "n", "sum", "y"], *rows])
    assert cells_of("a.data", text) == rows


@pytest.mark.parametrize(
    "remarks",
    [
        ['"an open remark', 'a pipe of 12"', "plain"],
        ["plain", '"quoted" in part', '"open to the end'],
    ],
)
def test_a_quotation_mark_between_tabs_joins_no_rows(remarks):
    rows = [[str(n), remark] for n, remark in enumerate(remarks)]
    assert cells_of("a.tsv", "".join(f"{n}\t{x}\n" for n, x in [["n", "remark"], *rows])) == rows


def test_a_quoted_cell_between_tabs_may_still_have_several_lines():
    text = 'n\tremark\n1\t"two\nlines"\n2\t"a ""b"""\n'
    assert cells_of("a.tsv", text) == [["1", "two\nlines"], ["2", 'a "b"']]


def test_a_repeated_name_is_renamed_and_the_assumed_label_is_pointed_out():
    names = ["age", "age.1", "AGE", *NAMES[3:]]
    assert_is_the_clean_table(dataset := load(write("a.csv", ROWS, names=names)))
    assert [field.name for field in dataset.table.schema.fields][:3] == ["age", "age.1", "AGE.2"]
    notes = " ".join(dataset.notes)
    assert "called 'AGE.2'" in notes
    assert "To predict another, give --label" in notes


PICTURE = np.arange(256, dtype=np.uint8).reshape(16, 16)


@pytest.mark.parametrize(
    "pixels",
    [
        PICTURE / np.float32(255),
        PICTURE.astype(np.float32),
        PICTURE.astype(np.int32),
        PICTURE * np.uint16(257),
    ],
    ids=["floats to 1", "floats to 255", "32 bits", "16 bits"],
)
def test_wide_pixels_give_the_picture(pixels):
    Image.fromarray(pixels).save("a.tiff")
    np.testing.assert_array_equal(read_images([Path("a.tiff")], (16, 16))[0], PICTURE)


@pytest.mark.parametrize("pixels", [PICTURE * np.uint16(16), PICTURE - np.float32(9)])
def test_pixels_of_an_unclear_range_are_refused(pixels):
    Image.fromarray(pixels).save("a.tiff")
    with pytest.raises(InputError, match="which value is white"):
        read_images([Path("a.tiff")], (16, 16))
