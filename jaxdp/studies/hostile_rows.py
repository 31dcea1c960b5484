"""Rows that are made to stand out, and how to add one to a data set's files."""

import contextlib
import csv
import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

from jaxdp.data.images import find_images
from jaxdp.data.lines import JSON_LINES, open_lines, read_objects
from jaxdp.data.npy import holds_npy
from jaxdp.data.options import DataOptions
from jaxdp.data.sources import locate
from jaxdp.data.tables.declared import Declared, names_among
from jaxdp.data.tables.schema import read_fields
from jaxdp.data.tables.sheet import PARQUET, Sheet
from jaxdp.data.tables.sources import read_sheet
from jaxdp.errors import InputError

MARK = "zqxcanary"  # a word that no other row holds
_LARGE = 987654


class HostileRow(NamedTuple):
    name: str
    looks_for: str
    add: Callable[[], None]  # to the files, in place


def hostile_rows(data: Path, options: DataOptions, users: str | None) -> list[HostileRow]:
    """Those that suit the data. With `users`, each is the only row of a new user."""
    kind, path, test = locate(str(data), options)
    test = Path(options.test_data) if options.test_data else test
    for file in filter(None, (path, test)):
        if file.suffix.lower() in (".gz", ".xlsx", ".json"):
            raise InputError(
                f"An audit cannot add a row to {file.name}. Save it as .csv or .jsonl."
            )
    facts, bounds = "facts that are read without noise", "sums and metrics that one row can move"
    adders: dict[str, Callable[..., None]] = {"tables": _add_to_table, "arrays": _add_to_arrays}
    if kind == "text":
        add = functools.partial(_add_to_text, users=users)
        rows = [HostileRow("a record with a word of its own", facts, lambda: add(path))]
        if test is not None:
            rows.append(
                HostileRow("a test record with a word of its own", facts, lambda: add(test))
            )
        return rows
    if kind == "folders of images":
        return [
            HostileRow(
                "an image in a folder of its own", facts, lambda: _add_image(path, own_label=True)
            ),
            HostileRow(
                "an image of one bright colour", facts, lambda: _add_image(path, own_label=False)
            ),
        ]
    if kind == "arrays" and path.is_dir() and not holds_npy(path):
        raise InputError("An audit cannot add a row to IDX files. Save them as an .npz file.")
    add = functools.partial(adders[kind], options=options, users=users)
    rows = [
        HostileRow("a row with a label of its own", facts, lambda: add(path, own_label=True)),
        HostileRow("a row of extreme values", bounds, lambda: add(path, own_label=False)),
    ]
    if test is not None:
        rows.append(
            HostileRow(
                "a test row with a label of its own", bounds, lambda: add(test, own_label=True)
            )
        )
    return rows


def _append(path: Path, text: str) -> None:
    start = "" if path.read_bytes().endswith(b"\n") else "\n"
    with path.open("a", encoding="utf-8") as file:
        file.write(f"{start}{text}\n")


def _add_to_text(path: Path, users: str | None) -> None:
    if path.suffix.lower() not in JSON_LINES:
        speaker = "" if users is None else f"{MARK}:\n"
        _append(path, f"\n{speaker}{MARK} {MARK}")
        return
    with open_lines(path) as lines:
        _, first = next(read_objects(path, lines))
    _append(path, json.dumps(dict.fromkeys(first, MARK)))


def _add_to_table(path: Path, options: DataOptions, users: str | None, own_label: bool) -> None:
    """The last row again, with some cells changed."""
    listed = read_fields(options.schema) if options.schema else []
    sheet = read_sheet(path, options, names_among(options.label, users))
    declared = Declared.of(sheet, options, users, listed)
    changes = {} if declared.owner is None else {declared.owner: str(_LARGE)}
    for place, column in enumerate(sheet.columns):
        last, field = column.codes[-1], declared.fields.get(place)
        if (
            (place == declared.label) == own_label
            and not (field and field.values)
            and not column.is_date[last]
        ):
            changes[place] = str(_LARGE) if column.is_number[last] else MARK
    cells = [changes.get(place, column.at(-1)) for place, column in enumerate(sheet.columns)]
    if path.suffix.lower() in PARQUET:
        _add_to_parquet(path, {sheet.titles[place]: cell for place, cell in changes.items()})
    elif path.suffix.lower() in JSON_LINES:
        _append(path, json.dumps(dict(zip(sheet.titles, cells, strict=True)) | {MARK: MARK}))
    else:
        _append(
            path, _separator(sheet).join('"{}"'.format(cell.replace('"', '""')) for cell in cells)
        )


def _separator(sheet: Sheet) -> str:
    """The one that cuts the last row most nearly into the sheet's columns."""
    with open_lines(sheet.path) as lines:
        last = list(lines)[sheet.lines[-1] - 1 :]
    return min(
        "\t;|, ",
        key=lambda one: abs(len(next(csv.reader(last, delimiter=one))) - len(sheet.columns)),
    )


def _add_to_parquet(path: Path, changes: dict[str, str]) -> None:
    table = parquet.read_table(path)
    row = table.slice(len(table) - 1)
    for place, field in enumerate(table.schema):
        if field.name.strip() in changes:
            # A type that cannot hold it keeps the cell as it was.
            with contextlib.suppress(pa.ArrowException):
                row = row.set_column(
                    place, field, pa.array([changes[field.name.strip()]]).cast(field.type)
                )
    parquet.write_table(pa.concat_tables([table, row]), path)


def _add_to_arrays(path: Path, options: DataOptions, users: str | None, own_label: bool) -> None:
    files = {file.stem.lower(): file for file in path.glob("*.[nN][pP][yY]")}
    if files:
        arrays = {name: np.load(file) for name, file in files.items()}
    else:
        with np.load(path) as archive:
            wanted = ("x_train", "y_train", "x_test", "y_test", users and users.lower())
            arrays = {name.lower(): archive[name] for name in archive if name.lower() in wanted}
    row = {name: arrays[name][-1:].copy() for name in ("x_train", "y_train")}
    is_one_label = row["y_train"].size == 1
    if own_label and is_one_label:
        row["y_train"][...] = arrays["y_train"].max() + 1
    elif row["x_train"].shape == row["y_train"].shape and not is_one_label:  # tokens
        row["y_train" if own_label else "x_train"][...] = 2 * int(arrays["x_train"].max()) + 1
    else:
        dtype = row["x_train"].dtype
        # A float16 holds it.
        row["x_train"][...] = min(_LARGE, np.iinfo(dtype).max) if dtype.kind in "iu" else 60_000
    if users:
        owners = arrays[users.lower()]
        row[users.lower()] = np.full(
            (1, *owners.shape[1:]), MARK if owners.dtype.kind in "US" else owners.max() + 1
        )
    arrays |= {name: np.concatenate([arrays[name], one]) for name, one in row.items()}
    for name in row if files else ():
        with files[name].open("wb") as file:
            np.save(file, arrays[name])
    if not files:
        with path.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)


def _add_image(folder: Path, own_label: bool) -> None:
    root = next((part for part in folder.iterdir() if part.name.lower() == "train"), folder)
    last = find_images(root)[0][-1]
    if own_label:
        (root / MARK).mkdir()
        shutil.copy(last, root / MARK)
    else:
        with Image.open(last) as image:
            Image.new("RGB", image.size, "magenta").save(last.with_name(f"{MARK}.png"))
