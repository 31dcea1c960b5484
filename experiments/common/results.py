"""An experiment's rows, merged over seeds, and saved with a chart."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from common.tables import Row, cell_text, save_table


def over_seeds(rows: Iterable[Row], *keys: str) -> list[Row]:
    """Merges the rows that agree on `keys`.

    Each other cell becomes a mean with its 95% t interval.
    """
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(key) for key in keys), []).append(row)

    def spread(values: list[float]) -> Row:
        radius = (
            stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else None
        )
        return {
            "mean": float(np.mean(values)),
            "radius": radius and float(radius),
            "by_seed": values,
        }

    return [
        {
            name: cell if name in keys else spread([float(row[name]) for row in group])
            for name, cell in group[0].items()
        }
        for group in groups.values()
    ]


@matplotlib.rc_context({"text.parse_math": False})
def save(
    stem: Path,
    rows: Sequence[Row],
    *,
    panels: str,
    labels: Sequence[str],
    bars: str,
    against: str | None = None,
) -> str:
    """Writes stem.json, .md and .png, and returns the table.

    The chart has a panel for each value of the column `panels`, and in it a bar for each row, as
    long as its `bars` and named by its `labels`. With `against`, each row is a point instead.
    """
    table, drawn = save_table(stem, rows), [row for row in rows if row.get(bars) is not None]
    figure = (
        _points(drawn, labels, against, bars) if against else _bars(drawn, panels, labels, bars)
    )
    figure.savefig(stem.with_suffix(".png"))
    return table


def _mean_and_radius(cell: Any) -> tuple[float, float]:
    return (cell["mean"], cell["radius"] or 0) if isinstance(cell, Mapping) else (cell, 0)


def _points(rows: Sequence[Row], labels: Sequence[str], across: str, up: str) -> Figure:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for row, marker in zip(rows, itertools.cycle("osD^vP"), strict=False):
        (x, x_radius), (y, y_radius) = _mean_and_radius(row[across]), _mean_and_radius(row[up])
        axes.errorbar(
            x,
            y,
            y_radius,
            x_radius,
            marker,
            label=", ".join(cell_text(row[label]) for label in labels),
        )
    axes.set(xlabel=across.replace("_", " "), ylabel=up.replace("_", " "))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _bars(rows: Sequence[Row], panels: str, labels: Sequence[str], bars: str) -> Figure:
    groups = {
        name: [row for row in rows if row[panels] == name] for name in (row[panels] for row in rows)
    }
    heights = [0.25 * len(group) + 0.6 for group in groups.values()]
    figure = Figure(figsize=(7, sum(heights) + 0.4), layout="constrained")
    grid = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, group) in zip(grid, groups.items(), strict=True):
        names = [
            ", ".join(cell_text(row.get(label)) for label in labels).strip(", ") for row in group
        ]
        means, radii = zip(*(_mean_and_radius(row[bars]) for row in group), strict=True)
        drawn = axes.barh(
            range(len(group)), means, xerr=radii if any(radii) else None, tick_label=names
        )
        axes.bar_label(drawn, [cell_text(row[bars]) for row in group], padding=3)
        axes.set_title(str(name), loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    grid[-1].set_xlabel(bars.replace("_", " "))
    return figure
