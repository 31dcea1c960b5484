"""An experiment's rows, saved as JSON, a Markdown table and a bar chart."""

import json
import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
from matplotlib.figure import Figure

Row: TypeAlias = Mapping[str, Any]

FORMAT_VERSION = 1


def save(stem: Path, rows: Sequence[Row], *, panels: str, labels: Sequence[str], bars: str) -> str:
    """Writes stem.json, .md and .png, and returns the table.

    The chart has a panel for each value of the column `panels`, and in it a bar for each row, as
    long as its `bars` and named by its `labels`.
    """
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
    _chart([row for row in rows if row.get(bars) is not None], panels, labels, bars).savefig(stem.with_suffix(".png"))
    return table


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value).replace("|", "\\|")


def _table(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([_cell(row.get(column)) for column in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _chart(rows: Sequence[Row], panels: str, labels: Sequence[str], bars: str) -> Figure:
    groups = {name: [row for row in rows if row[panels] == name] for name in (row[panels] for row in rows)}
    heights = [0.25 * len(group) + 0.6 for group in groups.values()]
    figure = Figure(figsize=(7, sum(heights) + 0.4), layout="constrained")
    grid = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, group) in zip(grid, groups.items(), strict=True):
        names = [", ".join(_cell(row[label]) for label in labels) for row in group]
        drawn = axes.barh(range(len(group)), [row[bars] for row in group], tick_label=names)
        axes.bar_label(drawn, [_cell(row[bars]) for row in group], padding=3)
        axes.set_title(str(name), loc="left", parse_math=False)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    grid[-1].set_xlabel(bars.replace("_", " "))
    return figure
