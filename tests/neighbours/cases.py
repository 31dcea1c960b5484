"""Small data sets of every kind, each with hostile rows that could be added to it."""

import csv
import dataclasses
import io
import json
import shutil
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

from tests.data.files import IDX_NAMES

MARK = "zqxcanary"
ROWS = 260  # more than the lines that a table's layout is guessed from


@dataclasses.dataclass(frozen=True)
class Case:
    """`write` takes a path with no suffix, training rows and test rows, and gives the flags that
    name the files.
    """

    write: Callable
    rows: list
    hostile: list
    flags: str = ""
    test_rows: list | None = None
    of_a_new_user: Callable | None = None
    order: Callable | None = None  # the key that the reader sorts rows by, if it does
    has_test_users: bool = True

    def place(self, row, is_first):
        """How many units are read before the row's."""
        if self.order:
            return sum(self.order(other) < self.order(row) for other in self.rows)
        return 0 if is_first else len(self.rows)

    def unit(self, random, row):
        """All that ε hides together with the row."""
        if self.of_a_new_user:
            others = [self.rows[n] for n in random.integers(len(self.rows), size=3)]
            return [self.of_a_new_user(one) for one in (row, *others, row)]
        return [row] * (3 if "--drop_duplicates" in self.flags else 1)


def _each_file(write_one, suffix):
    def write(stem, rows, test_rows):
        files = {"data": rows} | ({"test_data": test_rows} if test_rows else {})
        for flag, own in files.items():
            write_one(Path(f"{stem}-{flag}{suffix}"), own)
        return [f"--{flag}={stem}-{flag}{suffix}" for flag in files]

    return write


# Tables. A row is a dict of cells, or a line just as it is written.

ODD_CELLS = [
    *(
        MARK,
        f"{MARK} {MARK}",
        "",
        " ",
        "?",
        "none",
        "other",
        "YES",
        "yes.",
        "ｙｅｓ",
        "label",
        "age",
        "true",
    ),
    *(
        "2,5",
        "1.234,5",
        "1,234",
        "1,234.5",
        "2.5",
        "7",
        "-1",
        "1.0",
        "99999",
        "1e30",
        "inf",
        "(3)",
        "$4",
        "5%",
        "٣",
    ),
    *(
        "2024-03-01",
        "25/12/2020",
        "12/25/2020",
        "01.02.2020",
        "3 Mar 2021",
        "a;b",
        "a\tb",
        "a|b",
        'a"b',
        "a\nb",
    ),
]
LABELS = {
    "words": lambda random: str(random.choice(["yes", "no"])),
    "digits": lambda random: str(random.integers(5)),
    "amounts": lambda random: f"{random.normal(500, 50):.1f}",
}


def _table_rows(random, count, label, users, mark, first_user=0):
    """Several columns could be read two ways, and one is empty, so that one more cell could settle
    each.
    """
    return [
        ({"who": str(first_user + n * 4 // 5)} if users else {})
        | {
            "age": str(random.integers(20, 80)),
            "dose": f"{random.uniform(1, 9):.3f}",
            "weight": f"{random.uniform(40, 99):.1f}".replace(".", mark)
            if mark
            else str(random.integers(40, 99)),
            "day": f"{random.integers(1, 29):02}/{random.integers(1, 13):02}/2021",
            "remark": "",
            "ward": str(random.choice(["east", "west", "north"])),
            "label": LABELS[label](random),
        }
        for n in range(count)
    ]


def _hostile_cells(random, rows):
    names = [name for name in rows[0] if name != "who"]
    like = [
        rows[n] | {"age": str(100 + n)}
        for n in random.integers(len(rows), size=len(names) * len(ODD_CELLS))
    ]
    single = [like.pop() | {name: cell} for name in names for cell in ODD_CELLS]
    return single + [rows[0] | dict.fromkeys(names, cell) for cell in ODD_CELLS]


def _hostile_lines(names, separator):
    """They aim at the layout: the separator, the header, titles and padding."""
    width, words = len(names), [f"{MARK}{n}" for n in range(len(names) + 1)]
    lists = [
        *(
            words[:1],
            words[:2],
            words[: width - 1],
            words[:width],
            words,
            ["", *words[: width - 1]],
        ),
        *(
            names,
            names[::-1],
            [*words[: width - 1], "label"],
            [*words[: width - 1], ""],
            [""] * (width - 1) + ["yes"],
        ),
        *(
            [str(n) for n in range(width)],
            ["", *map(str, range(width - 1))],
            ["Unnamed: 0", *words[: width - 1]],
        ),
        [*map(str, range(width - 1)), "yes", "", ""],
    ]
    others = [one.join(words[:width]) for one in ",;\t|" if one != separator]
    return [
        *map(separator.join, lists),
        *others,
        f'"{MARK}',
        f'{MARK}"',
        f"\ufeff{MARK}",
        "sep=;",
        "sep=,",
        "sep=/",
    ]


def _write_delimited(separator, has_header, names):
    def write(path, rows):
        text = io.StringIO()
        writer = csv.writer(text, delimiter=separator, lineterminator="\n")
        writer.writerows([names] * has_header)
        for row in rows:
            text.write(row + "\n") if isinstance(row, str) else writer.writerow(row.values())
        path.write_text(text.getvalue(), "utf-8")

    return write


def _write_json(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")


def _write_parquet(path, rows):
    parquet.write_table(pa.Table.from_pylist(rows), path)


def table(
    suffix, flags="", separator=",", header=True, label="words", mark=None, test=False, keep=None
):
    random, users = np.random.default_rng(0), "--users" in flags
    rows, tests = (
        _table_rows(random, n, label, users, mark, first) for n, first in ((ROWS, 1), (150, 1000))
    )
    rows, tests = (
        [{name: row[name] for name in keep or row} for row in part] for part in (rows, tests)
    )
    hostile, names = _hostile_cells(random, rows), list(rows[0])
    if "--validation_size" not in flags:  # whose coins would fall on the rows in another order
        hostile += [
            rows[0] | {"label": spelling}
            for spelling in (f"{rows[0]['label']}.", rows[0]["label"].upper())
        ] * 4
    if suffix == ".jsonl":
        keys = [
            {f"{MARK}{n}": 1 for n in range(100)},
            {MARK: MARK},
            {"AGE": 3},
            {"": 1},
            {"0": 1},
            {"remark": True},
        ]
        hostile += [one for extra in keys for one in (rows[0] | extra, extra | rows[0])] * 4
        hostile += [dict(reversed(rows[0].items())), {"label": rows[0]["label"]}] * 4
        hostile += [{name.upper(): cell for name, cell in rows[0].items()}] * 4
        write = _write_json
    elif suffix == ".parquet":  # a column has one type, which is the file's
        rows, tests = ([row | {"age": float(row["age"])} for row in part] for part in (rows, tests))
        hostile = [
            row | {"age": [None, np.nan, np.inf, 2.5, 101.0][n % 5]}
            for n, row in enumerate(hostile)
        ]
        write = _write_parquet
    else:
        hostile += _hostile_lines(names, separator) * 4 * (not users)
        write = _write_delimited(separator, header, names)
    new_user = (lambda row: row | {"who": MARK}) if users else None
    return Case(_each_file(write, suffix), rows, hostile, flags, tests if test else None, new_user)


# Text. A row is a record and its user.

_WORDS = ["red", "green", "blue", "cat", "dog"]
ODD_TEXTS = [
    *(
        MARK,
        f"{MARK} " * 300,
        " ".join(f"{MARK}{n}" for n in range(200)),
        "red " * 300,
        f"RED {MARK}",
        "...",
        "é" * 99,
    ),
    *(
        f"{MARK}\u2028{MARK}",
        f"{MARK}\x0c{MARK}",
        "<end> <unknown>",
        f"{MARK}:",
        f"\ufeff{MARK}",
        "İ ǅ ß",
    ),
]


def text(suffix, flags="", test=False, fields=("text",)):
    random, users = np.random.default_rng(0), "--users" in flags

    def records(count, first_user):
        return [
            (" ".join(random.choice(_WORDS, 6)), f"u{first_user + n * 4 // 5}")
            for n in range(count)
        ]

    def write(path, rows):
        if suffix == ".jsonl":
            _write_json(
                path,
                [
                    x if isinstance(x, dict) else dict.fromkeys(fields, x[0]) | {"who": x[1]}
                    for x in rows
                ],
            )
        else:
            path.write_text(
                "".join(f"{who}:\n" * users + f"{said}\n\n" for said, who in rows), "utf-8"
            )

    hostile = [(said, MARK) for said in ODD_TEXTS]
    if suffix == ".jsonl" and not users:
        usual = ["prompt", "response", "completion", "question", "answer", "text"]
        hostile += [
            dict.fromkeys(names, MARK)
            for names in (usual, usual[:2], usual[3:5], usual[5:], [*fields, MARK])
        ]
    new_user = (lambda row: (row[0], MARK)) if users else None
    flags += " --max_length=8" if "lstm" in flags else " --max_length=48"
    return Case(
        _each_file(write, suffix),
        records(ROWS, 0),
        hostile,
        flags,
        records(40, 1000) if test else None,
        new_user,
    )


# Images. A row is a file's path in the data set, and a picture.


def images(flags="", test=False):
    random = np.random.default_rng(0)

    def picture(*shape, dtype=np.uint8):
        return Image.fromarray(random.integers(np.iinfo(dtype).max, size=shape, dtype=dtype))

    def write(stem, rows, test_rows):
        for root, own in (
            [(stem / "train", rows), (stem / "test", test_rows)] if test else [(stem, rows)]
        ):
            root.mkdir(parents=True, exist_ok=True)
            for stale in set(root.iterdir()) - {root / "cat", root / "dog"}:
                shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
            for stale in root.glob(f"*/*{MARK}*"):
                stale.unlink()
            for copy, (name, image) in enumerate(own):
                path = root / name.format(copy)
                if not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    image.save(path)
        return [f"--data={stem}"]

    def order(row):
        return row[0].casefold().split("/")

    rows, tests = (
        [(f"{x}/{n}.png", picture(4, 4)) for x in ("cat", "dog") for n in range(count)]
        for count in (40, 5)
    )
    odd = (
        picture(4, 4, 3),
        picture(4, 4, 4),
        picture(4, 4, dtype=np.uint16),
        picture(6, 4),
        picture(4, 4).convert("P"),
    )
    names = [f"{start}{MARK}{{}}" for start in ("cat/!", "dog/z")]
    hostile = [(f"{name}.png", image) for name in names for image in odd] + [
        (f"{names[0]}.jpg", odd[0])
    ]
    folders = (MARK, f"!{MARK}", "other", "train", "test", "train/cat", "val/dog", "dog.", "")
    hostile += [(f"{folder}/{MARK}{{}}.png".lstrip("/"), picture(4, 4)) for folder in folders]
    return Case(write, rows, hostile, flags, tests if test else None, order=order)


# Arrays. A row is its inputs, its label and its user.


def _write_arrays(kind, users):
    def write(stem, rows, test_rows):
        (x, y, who), (x_test, y_test, _) = (
            map(np.array, zip(*part, strict=True)) for part in (rows, test_rows)
        )
        arrays = {"x_train": x, "y_train": y, "x_test": x_test, "y_test": y_test}
        if kind == "npz":
            np.savez(f"{stem}.npz", **arrays, **{"who": who} if users else {})
            return [f"--data={stem}.npz"]
        stem.mkdir(exist_ok=True)
        for idx_name, (name, array) in zip(IDX_NAMES, arrays.items(), strict=True):
            if kind == "npy":
                np.save(stem / name, array)
            else:
                header = struct.pack(f">4B{array.ndim}I", 0, 0, 0x0D, array.ndim, *array.shape)
                (stem / idx_name).write_bytes(header + array.astype(">f4").tobytes())
        return [f"--data={stem}"]

    return write


def arrays(kind, flags="", labels="classes"):
    random, users = np.random.default_rng(0), "--users" in flags

    def row(user):
        if labels == "tokens":
            return *random.integers(12, size=(2, 3)), user
        label = random.integers(3)
        return random.random((3, 3)), np.eye(3)[label] if labels == "one-hot" else label, user

    rows, tests = ([row(n * 4 // 5) for n in range(count)] for count in (ROWS, 40))
    x, y, user = row(-1)
    if labels == "tokens":
        hostile = [
            one
            for n in (-100, -1, 15, 16, 99999)
            for one in ((x * 0 + n, y, user), (x, y * 0 + n, user))
        ]
    else:
        odd = (
            [[0, 0, 0], [1, 1, 0], [0, 0, 7], [0.5, 0.5, 0]]
            if labels == "one-hot"
            else [3, 7, 99999, -1, 2.5, np.nan]
        )
        hostile = [(x, label, user) for label in odd] + [
            (x * n, y, user) for n in (0, 255, -1e30, np.nan, np.inf)
        ]
    new_user = (lambda row: (*row[:2], -1)) if users else None
    return Case(
        _write_arrays(kind, users), rows, hostile, flags, tests, new_user, has_test_users=False
    )


_NAMED, _USERS, _COPIES, _VALIDATION = (
    "--label=label",
    "--users=who",
    "--drop_duplicates",
    "--validation_size=40",
)
CASES = {
    "csv": lambda: table(".csv", _NAMED),
    "csv with a header that is not declared": lambda: table(
        ".csv", keep=("age", "dose", "weight", "label")
    ),
    "csv with no header": lambda: table(".csv", header=False, label="digits"),
    "csv of two columns": lambda: table(
        ".csv", header=False, label="digits", keep=("dose", "label")
    ),
    "csv of words": lambda: table(".csv", "--noheader", header=False, keep=("ward", "label")),
    "csv with its label first": lambda: table(
        ".csv", "--label=0", header=False, label="digits", keep=("label", "age", "dose")
    ),
    "csv with users": lambda: table(
        ".csv", f"{_NAMED} {_USERS} {_VALIDATION}", label="amounts", mark="."
    ),
    "csv with users and a test file": lambda: table(".csv", f"{_NAMED} {_USERS}", test=True),
    "csv with copies": lambda: table(".csv", f"--header {_COPIES} {_VALIDATION}", label="digits"),
    "csv with groups": lambda: table(".csv", f"{_NAMED} --group=ward"),
    "csv with a test file": lambda: table(".csv", _NAMED, test=True, mark="."),
    "csv with no header and a test file": lambda: table(
        ".data", header=False, label="digits", test=True
    ),
    "csv with declared classes": lambda: table(
        ".csv", f"{_NAMED} --classes=yes,no {_COPIES}", test=True
    ),
    "semicolons and decimal commas": lambda: table(".csv", _NAMED, ";", mark=","),
    "tsv": lambda: table(".tsv", separator="	", header=False, label="amounts"),
    "bars": lambda: table(".csv", "--header", "|", label="digits"),
    "parquet": lambda: table(".parquet", label="digits"),
    "parquet with users": lambda: table(".parquet", f"{_NAMED} {_USERS}", test=True),
    "json table": lambda: table(".jsonl", _NAMED),
    "json table with users": lambda: table(".jsonl", f"{_NAMED} {_USERS}", label="amounts"),
    "json table with a test file": lambda: table(".jsonl", f"{_NAMED} {_COPIES}", test=True),
    "text": lambda: text(".txt"),
    "words": lambda: text(".txt", f"--model=lstm {_COPIES} {_VALIDATION}"),
    "words with a test file": lambda: text(".txt", "--model=lstm --records=paragraphs", test=True),
    "a play": lambda: text(".txt", "--model=lstm --users=speaker"),
    "json text": lambda: text(".jsonl", "--model=lstm"),
    "json prompts": lambda: text(".jsonl", _COPIES, test=True, fields=("prompt", "response")),
    "json text with users": lambda: text(".jsonl", f"--model=lstm {_USERS}", test=True),
    "images": images,
    "images with copies": lambda: images(f"{_COPIES} --image_size=3 --validation_size=10"),
    "images with a test folder": lambda: images(test=True),
    "npz": lambda: arrays("npz"),
    "npz with users": lambda: arrays("npz", f"{_USERS} {_VALIDATION}"),
    "npz of one-hot labels": lambda: arrays("npz", _COPIES, "one-hot"),
    "npz of tokens": lambda: arrays("npz", labels="tokens"),
    "npy": lambda: arrays("npy", _VALIDATION),
    "npy of one-hot labels": lambda: arrays("npy", labels="one-hot"),
    "npy of tokens": lambda: arrays("npy", _COPIES, "tokens"),
    "idx": lambda: arrays("idx"),
}
