"""The figure of a training run."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from jaxdp.accounting.guarantee import SAMPLINGS, Guarantee, round_up
from jaxdp.training.run import Point


def plot_accuracy(path: Path, curve: Sequence[Point], guarantee: Guarantee | None, split: str, title: str) -> None:
    """Held-out accuracy against the ε spent, or against steps for a run that is not private."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    spent = [point.step if point.epsilon is None else point.epsilon for point in curve]
    accuracy = [100 * point.accuracy for point in curve]
    axes.plot(spent, accuracy, marker="o", markersize=4)
    axes.annotate(f"{accuracy[-1]:.1f}%", (spent[-1], accuracy[-1]), (0, -14), textcoords="offset points", ha="center")
    if guarantee is None:
        axes.set_xlabel("Steps (no privacy guarantee)")
    else:
        axes.set_xlabel(f"ε spent, at δ = {round_up(guarantee.delta)}, for {SAMPLINGS[guarantee.sampling][1]}")
    axes.set_ylabel(f"{split.capitalize()} accuracy (%)")
    axes.set_title(title, parse_math=False)  # it holds the user's file name
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)
