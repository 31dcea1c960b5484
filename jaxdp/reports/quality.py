"""A trained model's figures beside a constant's: in result.json, in words, and as a page."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdp.data.outline import Outline
from jaxdp.reports import pages
from jaxdp.tasks.quality import Quality
from jaxdp.training.outcome import GroupResult, Outcome

_TITLES = {
    "auc": "AUC",
    "average_precision": "average precision",
    "log_loss": "log loss",
    "calibration_error": "calibration error",
    "mean_probability": "mean probability",
}
_DEVIATIONS = 2  # of a figure's noise, in its stated margin
_USEFUL_AUC = 0.6


class Comparison(NamedTuple):
    title: str
    figure: str  # with its margin, if it has noise
    baseline: str


def quality_fields(outline: Outline, quality: Quality | None) -> dict[str, Any]:
    if quality is None:
        return {}
    split = outline.metric.split

    def named(figures: dict[str, Any]) -> dict[str, Any]:
        return {f"{split}_{name}" if name in _TITLES else name: x for name, x in figures.items()}

    return named(quality.figures) | {
        f"{split}_recall": dict(zip(_class_names(outline), quality.recall, strict=True)),
        "class_shares": dict(zip(_class_names(outline), quality.shares, strict=True)),
        "figure_noise": named(quality.noise),
    }


def group_fields(outline: Outline, groups: Sequence[GroupResult]) -> dict[str, Any]:
    """A group with too few held-out rows has null."""
    split, task = outline.metric.split, outline.metric.task

    def fields(group: GroupResult) -> dict[str, Any] | None:
        if group.score is None or group.loss is None:
            return None
        return (
            {"size": group.size, f"{split}_{task.metric}": group.score}
            | task.figures(split, group.loss)
            | baseline_fields(outline, group.score, group.loss)
            | {"metric_noise": group.noise}
            | quality_fields(outline, group.quality)
        )

    return {"groups": {group.name: fields(group) for group in groups}} if groups else {}


def baseline_fields(outline: Outline, score: float, loss: float) -> dict[str, float]:
    """For a regression, the error of always predicting the mean, which R² is measured against."""
    if outline.metric.key == "r2" and score < 1:
        return {"baseline_rmse": math.sqrt(loss / (1 - score))}
    return {}


def score_of(outline: Outline, score: float, noise: float | None, digits: int = 1) -> str:
    """With its margin, if it has noise."""
    margin = f" ± {outline.metric.show(_DEVIATIONS * noise, digits)}" if noise else ""
    return outline.metric.show(score, digits) + margin


def baseline_of(outline: Outline, quality: Quality, digits: int = 1) -> str:
    """A constant's accuracy."""
    return score_of(outline, max(quality.shares), quality.noise.get("baseline_accuracy"), digits)


def group_lines(outline: Outline, groups: Sequence[GroupResult]) -> list[str]:
    lines = []
    for group in _shown(groups):
        figures = ["too few held-out rows"]
        if group.score is not None:
            figures = [
                f"{outline.metric.task.metric_name} {score_of(outline, group.score, group.noise)}"
            ]
        if group.quality:
            figures[0] += f" (a constant has {baseline_of(outline, group.quality)})"
            figures += [
                f"AUC {one.figure}" for one in comparisons(group.quality) if one.title == "AUC"
            ]
        # repr, so that a terminal takes no name for a command.
        lines.append(f"Where {outline.options.group} is {group.name!r}: {', '.join(figures)}")
    return lines


def comparisons(quality: Quality) -> list[Comparison]:
    """A constant is the model that ignores its input, and states each class's share of the rows."""
    baselines = quality.figures | {"baseline_auc": 0.5, "baseline_calibration_error": 0}
    baselines["baseline_mean_probability"] = quality.shares[-1]
    found = []
    for name, title in _TITLES.items():
        if (figure := quality.figures[name]) is not None:
            margin = f" ± {_DEVIATIONS * quality.noise[name]:.3f}" if name in quality.noise else ""
            found.append(
                Comparison(title, f"{figure:.3f}{margin}", f"{baselines[f'baseline_{name}']:.3f}")
            )
    return found


def verdict(outline: Outline, outcome: Outcome) -> str | None:
    """Says so, if the model is no better than a constant."""
    accuracy, noise, quality = (
        outcome.curve[-1].accuracy,
        outcome.metric_noise or 0,
        outcome.quality,
    )
    if quality is None:
        if outline.metric.key == "r2" and accuracy <= _DEVIATIONS * noise:
            return "The model is not measurably better than always predicting the mean."
        return None
    baseline = max(quality.shares)
    noise = np.hypot(noise, quality.noise.get("baseline_accuracy", 0))
    # Half a point, or a tenth of the constant's errors, is within what another split would change.
    if accuracy > baseline + _DEVIATIONS * noise + min(0.005, (1 - baseline) / 10):
        return None
    commonest = _class_names(outline)[int(np.argmax(quality.shares))]
    words = f"The accuracy is no better than that of always answering '{commonest}'"
    auc = quality.figures["auc"]
    margin = _DEVIATIONS * quality.noise.get("auc", 0)
    if auc is None or abs(auc - _USEFUL_AUC) < margin:
        return f"{words}. Too few rows were held out to tell whether the model ranks them."
    if auc > _USEFUL_AUC:
        return (
            f"{words}. The model does rank the rows, so use its probabilities, and not its answers."
        )
    return f"{words}, and the model ranks the rows little better than chance."


def write_report(folder: Path, title: str, outline: Outline, outcome: Outcome) -> None:
    last, quality = outcome.curve[-1], outcome.quality
    groups = [(group, _group_figures(outline, group)) for group in _shown(outcome.groups)]
    fullest = max((own for _, own in groups), key=len, default={})
    page = pages.render(
        "training.html",
        title=title,
        outline=outline,
        outcome=outcome,
        verdict=verdict(outline, outcome),
        figures=_figures(outline, last.accuracy, last.loss, outcome.metric_noise, quality),
        classes=_class_names(outline) if quality else [],
        groups=groups,
        group_titles=dict.fromkeys(itertools.chain(fullest, *(own for _, own in groups))),
    )
    pages.save(folder, page)


def _figures(
    outline: Outline, score: float, loss: float, noise: float | None, quality: Quality | None
) -> list[Comparison]:
    """The task's own metric comes first. Where no constant was measured, the baseline is blank."""
    split, task = outline.metric.split, outline.metric.task
    baselines = baseline_fields(outline, score, loss)
    baseline = baseline_of(outline, quality) if quality else "0" if baselines else ""
    found = [Comparison(task.metric_name, score_of(outline, score, noise), baseline)]
    for key, value in task.figures(split, loss).items():
        name = key.removeprefix(f"{split}_")
        baseline = f"{baselines[f'baseline_{name}']:.5g}" if baselines else ""
        found.append(Comparison(name.replace("rmse", "RMSE"), f"{value:.5g}", baseline))
    return found + (comparisons(quality) if quality else [])


def _group_figures(outline: Outline, group: GroupResult) -> dict[str, Comparison]:
    if group.score is None or group.loss is None:
        return {}
    found = _figures(outline, group.score, group.loss, group.noise, group.quality)
    if group.quality:
        recalls = zip(_class_names(outline), group.quality.recall, strict=True)
        found += [
            Comparison(f"recall of “{name}”", f"{recall:.1%}", "")
            for name, recall in recalls
            if recall is not None
        ]
    return {one.title: one for one in found}


def _shown(groups: Sequence[GroupResult]) -> Sequence[GroupResult]:
    """The last group holds the rows that are in no other, and usually there are none."""
    return groups[:-1] if groups and groups[-1].score is None else groups


def _class_names(outline: Outline) -> list[str]:
    return list(outline.classes or map(str, range(outline.num_classes)))
