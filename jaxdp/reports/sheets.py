"""CSV that a spreadsheet opens without running any of it."""

import csv
import re
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

_FORMULA = re.compile(r"[\t\r]|\s*[=+@-]")
_NUMBER = re.compile(r"[+-]?\d+\.?\d*(e[+-]?\d+)?")


def write_csv(file: TextIO, columns: Mapping[str, Iterable[Any]]) -> None:
    writer = csv.writer(file)
    writer.writerow(columns)
    writer.writerows(map(_as_text, row) for row in zip(*columns.values(), strict=True))


def _as_text(cell: Any) -> Any:
    return (
        f"'{cell}"
        if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
        else cell
    )
