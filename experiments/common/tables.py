"""Rows of results, saved as JSON and as a Markdown table. It needs only jax."""

import json
import os
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax

Row: TypeAlias = Mapping[str, Any]

FORMAT_VERSION = 1


def save_table(stem: Path, rows: Sequence[Row]) -> str:
    """Writes stem.json and stem.md, and returns the table."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    machine = {
        "device": jax.devices()[0].device_kind,
        "cpu_cores": os.cpu_count(),
        "python": platform.python_version(),
        "jax": jax.__version__,
    }
    content = {"format_version": FORMAT_VERSION, "machine": machine, "rows": rows}
    stem.with_suffix(".json").write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    table = _table(rows)
    stem.with_suffix(".md").write_text(table, encoding="utf-8")
    return table


def cell_text(value: Any) -> str:
    if isinstance(value, Mapping):
        digits = 3 if abs(value["mean"]) < 10 else 1
        style = ".1e" if 0 < abs(value["mean"]) < 1e-3 else f".{digits}f"
        return " ± ".join(
            format(number, style)
            for number in (value["mean"], value["radius"])
            if number is not None
        )
    if isinstance(value, list | tuple):
        return ", ".join(map(cell_text, value))
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _table(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *([cell_text(row.get(column)) for column in columns] for row in rows),
    ]
    return "".join(f"| {' | '.join(map(_escaped, line))} |\n" for line in lines)


def _escaped(text: str) -> str:
    return re.sub(r"[|\[\\]|<(?=\S)", r"\\\g<0>", " ".join(text.splitlines()))
