"""The figures of a training run and of a guarantee."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from jaxdp.accounting.guarantee import Guarantee, round_up
from jaxdp.accounting.trade_off import TradeOff

if TYPE_CHECKING:
    from jaxdp.data.outline import Metric
    from jaxdp.training.outcome import Point


def plot_accuracy(
    path: Path, curve: Sequence["Point"], guarantee: Guarantee | None, metric: "Metric", title: str
) -> None:
    """Held-out accuracy against the ε spent, or against steps for a run that is not private."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    # A filter or a search states one ε for the whole run.
    by_step = len({point.epsilon for point in curve}) == 1
    spent = [point.step if by_step else point.epsilon or 0 for point in curve]
    accuracy = [point.accuracy for point in curve]
    axes.plot(spent, accuracy, marker="o", markersize=4)
    axes.annotate(
        metric.show(accuracy[-1]),
        (spent[-1], accuracy[-1]),
        (0, -14),
        textcoords="offset points",
        ha="center",
    )
    if guarantee is None:
        axes.set_xlabel("Steps (no privacy guarantee)")
    else:
        across = f"Steps, within ε = {round_up(guarantee.epsilon)}" if by_step else "ε spent"
        axes.set_xlabel(f"{across}, at δ = {round_up(guarantee.delta)}, for {guarantee.neighbours}")
    axes.set_ylabel(metric.title)
    axes.yaxis.set_major_formatter(lambda value, _: metric.show(value))
    axes.set_title(title, parse_math=False)  # it holds the user's file name
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)


def plot_trade_off(path: Path, curve: TradeOff, guarantee: Guarantee) -> None:
    """The run's curve beside the one that its single (ε, δ) implies, whole and at low false
    positive rates.
    """
    figure = Figure(figsize=(9.6, 4.4), layout="constrained")
    whole, low = figure.subplots(1, 2)
    rates = np.union1d(np.linspace(0, 1, 401), np.geomspace(1e-6, 1, 200))
    lines = {
        "this run": (curve, "-", "C0"),
        f"any run with ε = {round_up(guarantee.epsilon)} at δ = {round_up(guarantee.delta)}": (
            TradeOff(guarantee.epsilon, guarantee.delta),
            "--",
            "C1",
        ),
        "guessing": (TradeOff(0, 0), ":", "gray"),
    }
    for label, (line, style, colour) in lines.items():
        whole.plot(rates, line(rates), style, color=colour, label=label)
        low.loglog(rates[1:], line.best_tpr(rates[1:]), style, color=colour)
    whole.set(ylabel="Least false negative rate", xlim=(0, 1), ylim=(0, 1))
    low.set(ylabel="Highest true positive rate", xlim=(1e-6, 1), ylim=(1e-6, 1))
    for axes in whole, low:
        axes.set_xlabel("False positive rate")
        axes.grid(alpha=0.3)
    whole.legend()
    figure.suptitle(f"The best that any attack can do, for {guarantee.neighbours}")
    figure.savefig(path, dpi=150)
